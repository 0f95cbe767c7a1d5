"""A container image that has been resolved."""

from paceline.records.base import Record


class Image(Record, frozen=True):
    # As the spec names it.
    reference: str
    runtime: str
    # Names the content that runs, added layers included. Docker and Podman are told to run this.
    id: str
    # Its digest in a registry. None for a local image, which has none to pin, and for one with added layers.
    digest: str | None = None
    # With added layers: what `reference` stood for.
    base_digest: str | None = None
    # Of Docker's and Podman's: its layers and settings, hashed. Another machine's store may give it another ID.
    content: str | None = None
    # The name of an image that Paceline built.
    name: str | None = None
    # Apptainer and enroot run a file, and get added layers as folders to lay over it.
    file: str | None = None
    overlays: tuple[str, ...] = ()
    # For a job, whose nodes cannot see the submitter's store: the image as a file, while the job lasts.
    archive: str | None = None
    # False in a dry run that would have had to pull or build it: nothing can be run or read in it.
    present: bool = True
    # Whether the Docker engine of the machine that prepared it is rootless. Other nodes are asked for themselves.
    rootless: bool = False
    # Whether Paceline added to it. Earlier releases show that only by `name`, `base_digest` or `overlays`.
    changed: bool = False

    @property
    def label(self) -> str:
        """Its name for people, which never passes one with added layers off as the stock image."""
        if self.changed or self.name or self.base_digest or self.overlays:
            return f"{self.name or 'an image'} built on {self.reference}"
        return self.reference

    def derived(self, **changes: object) -> "Image":
        """Describe an image made from this one, which must never be recorded as the stock one."""
        anew = {"digest": None, "content": None, "changed": True, "base_digest": self.digest or self.base_digest}
        return self.model_copy(update=anew | changes)

"""Host paths inside a container, and how each runtime spells them."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from paceline.records.errors import InputError


class Mount(NamedTuple):
    source: Path
    target: Path
    read_only: bool = False

    @property
    def as_flag(self) -> str:
        """The --mount flag of Docker, Podman and Apptainer, which read it as one row of CSV."""
        row = io.StringIO()
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        if self.read_only:
            fields.append("readonly")
        csv.writer(row).writerow(fields)
        return f"--mount={row.getvalue().rstrip()}"

    @property
    def as_fstab(self) -> str:
        """enroot's --mount flag. Its colons become the spaces of an fstab line, so other blanks are escaped."""
        if ":" in f"{self.source}{self.target}":
            raise InputError(f"enroot cannot mount {self.source} at {self.target}. Use paths without ':'.")
        paths = (
            re.sub(r"[\\ \t\n]", lambda blank: f"\\{ord(blank[0]):03o}", str(path))
            for path in (self.source, self.target)
        )
        return f"--mount={':'.join(paths)}:none:x-create=auto,rbind,{'ro' if self.read_only else 'rw'}"


def parse_mounts(texts: Iterable[str], folder: Path) -> list[Mount]:
    """Parse "path[:ro]" and "host:/container[:ro]" into mounts, outermost first. The last for a target wins."""
    mounts = {}
    for text in texts:
        paths = re.sub(r":r[ow]$", "", text)
        host, separator, inside = paths.partition(":/")
        source = Path(os.path.normpath(folder / Path(host).expanduser()))
        target = Path("/", inside) if separator else source
        mounts[target] = Mount(source, target, text.endswith(":ro"))
    return [mounts[target] for target in sorted(mounts)]

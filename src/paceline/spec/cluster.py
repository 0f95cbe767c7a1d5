"""The spec's `cluster` section, with the keys of each kind of cluster."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from paceline.records.errors import InputError
from paceline.spec.container_options import ContainerOptions
from paceline.spec.pod_template import Manifest, gpus_in, read_pod_template
from paceline.spec.values import Command, Duration, Names, Program

# The keys that say where and when a run takes place, but not what it measures.
PLACEMENT_KEYS = (
    *("partition", "account", "qos", "exclude", "options", "queue_wait", "replace_bad_nodes"),
    *("setup", "images", "python", "hosts", "scratch", "namespace", "queue", "check_speed"),
)
# Options of sbatch that Paceline depends on, and what to do instead.
_RESERVED = {
    "nodes N": "Set cluster.nodes.",
    "time t time-min deadline": "Slurm's limits follow from gate.budget.",
    "exclude x": "Set cluster.exclude.",
    "output o error e open-mode": "The job writes to job.log in the run folder.",
    "job-name J": "The job is found by its name.",
    "export export-file": "The job gets this shell's environment.",
    "oversubscribe s": "Timings need exclusive nodes.",
    "array a wrap wait W test-only requeue clusters M": "Paceline submits one job and follows it.",
}


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError(f"{text!r} is empty or holds a control character. Give one line of text.")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class ClusterSpec(BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """The keys that every kind of cluster has."""

    kind: Literal["local", "slurm", "ssh", "kubernetes"] = "local"
    nodes: int = Field(default=1, ge=1, le=4096)
    # On each node.
    processes: int = Field(default=1, ge=1, le=256)
    gpus: PositiveInt | None = None
    # The container runtime for arms with an image.
    runtime: Literal["auto", "docker", "podman", "apptainer", "enroot"] = "auto"
    # How an image reaches a node that lacks it.
    images: Literal["registry", "archive"] = "registry"
    # More words for the runtime's command, such as a site's own devices.
    container_options: ContainerOptions = ()
    # Shell commands that each node runs first.
    setup: Names = ()
    # Whether preflight measures the devices and links, and refuses a node that is slow beside its peers.
    check_speed: bool = False
    # What runs the agent on another machine. By default Paceline's own interpreter, or `python3` if no file is shared.
    python: Program | None = None

    # Whether the nodes see this machine's files, at the same paths.
    shares_files: ClassVar[bool] = True
    # Whether the cluster itself starts an arm's image, with the agent inside it.
    starts_images: ClassVar[bool] = False

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes

    def without(self, hosts: Sequence[str]) -> "ClusterSpec":
        """Return a spec whose leases stay off these hosts. Raises InputError if that cannot be."""
        raise InputError(f"A {self.kind} cluster cannot leave nodes out.")


class _SlurmKeys(ClusterSpec, frozen=True):
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    exclude: Names = ()
    # More options for sbatch.
    options: Command = ()
    # The part of the budget that is set aside for the queue.
    queue_wait: Duration | None = None
    # How many times to exclude nodes that fail or are slow, and go on with others.
    replace_bad_nodes: int = Field(default=0, ge=0, le=16)

    @field_validator("exclude", "options")
    @classmethod
    def _lines(cls, texts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_one_line, texts))

    @field_validator("options")
    @classmethod
    def _free_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not (named := re.match(r"--([\w-]+)|-(\w)", option)):
                raise ValueError(f"'{option}' is not an option. Write each as one word, like --constraint=ib.")
            for names, instead in _RESERVED.items():
                if (named[1] or named[2]) in names.split():
                    raise ValueError(f"{named[0]} is Paceline's to set. {instead}")
        return options


class SlurmSpec(_SlurmKeys, frozen=True):
    """An exclusive allocation on a Slurm cluster."""

    kind: Literal["slurm"] = "slurm"

    def without(self, hosts: Sequence[str]) -> Self:
        return self.model_copy(update={"exclude": (*self.exclude, *hosts)})


class LocalSpec(_SlurmKeys, frozen=True):
    """This machine, on which each node is an agent of its own.

    It accepts the other kinds' keys, so that `--set cluster.kind=local` tries a spec out. Stored specs have Slurm's.
    """

    @model_validator(mode="before")
    @classmethod
    def _without_other_kinds_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        if "kind" not in given:
            # Forgetting it would train on the login node.
            own = given.keys() - ClusterSpec.model_fields.keys()
            fitting = {kind: own & _SPEC_OF_KIND[kind].model_fields.keys() for kind in ("slurm", "ssh", "kubernetes")}
            kind = "ssh" if "hosts" in own else max(fitting, key=lambda kind: len(fitting[kind]))
            if fitting[kind]:
                key, name = min(fitting[kind]), "SSH" if kind == "ssh" else kind.title()
                raise ValueError(f"'{key}' is for {name}, and the default cluster is local. Add 'kind: {kind}'.")
        kept = dict(given)
        if hosts := kept.get("hosts"):
            # The options are ssh's, and not sbatch's.
            kept = {"nodes": len(TypeAdapter(Names).validate_python(hosts)), **kept, "options": ()}
        others = (SshSpec.model_fields.keys() | KubernetesSpec.model_fields.keys()) - cls.model_fields.keys()
        return {key: value for key, value in kept.items() if key not in others}


class SshSpec(ClusterSpec, frozen=True):
    """Hosts that the user's own `ssh` reaches. The first `nodes` of them are used, and by default all."""

    kind: Literal["ssh"] = "ssh"
    hosts: Names
    # More words for ssh.
    options: Command = ()
    # The hosts' folder for what is sent to them.
    scratch: Line = "/var/tmp"
    # A name or a path on the hosts, where commands start in the home folder.
    python: Annotated[Line, AfterValidator(lambda path: re.sub("^~/", "./", path))] | None = None
    # How many times the hosts past the first `nodes` may take the place of bad ones.
    replace_bad_nodes: int = Field(default=0, ge=0, le=16)

    shares_files: ClassVar[bool] = False

    def without(self, hosts: Sequence[str]) -> Self:
        if len(left := tuple(host for host in self.hosts if host not in hosts)) < self.nodes:
            raise InputError(f"cluster.hosts has no spare beyond the {self.nodes} of cluster.nodes.")
        return self.model_copy(update={"hosts": left})

    @model_validator(mode="before")
    @classmethod
    def _one_node_a_host(cls, given: object) -> object:
        if isinstance(given, Mapping) and given.get("hosts"):
            return {"nodes": len(TypeAdapter(Names).validate_python(given["hosts"])), **given}
        return given

    @field_validator("hosts")
    @classmethod
    def _destinations(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not hosts:
            raise ValueError("this needs the hosts as you name them to ssh, such as [gpu1, gpu2].")
        for host, times in Counter(hosts).items():
            if not re.fullmatch(r"\w[\w.@:%/\[\]+-]*|[0-9a-fA-F:]+", host):
                raise ValueError(f"{host!r} is no host. Write NAME or USER@NAME. ssh's flags go under 'options'.")
            if times > 1:
                raise ValueError(f"{host} is listed {times} times. For several processes on it, set cluster.processes.")
        return hosts

    @field_validator("scratch")
    @classmethod
    def _absolute(cls, folder: str) -> str:
        if not re.fullmatch(r"(/[\w.+-]+)+/?", folder):
            raise ValueError(f"'{folder}' must be an absolute path of letters, digits, '.', '_' and '-'.")
        return folder.rstrip("/")

    @model_validator(mode="after")
    def _enough_hosts(self) -> Self:
        if self.nodes > len(self.hosts):
            raise ValueError(f"'nodes' is {self.nodes}, and 'hosts' lists {len(self.hosts)}. Add hosts or drop it.")
        return self


class KubernetesSpec(ClusterSpec, frozen=True):
    """One Indexed Job with a pod on each node, made through the user's own `kubectl`."""

    kind: Literal["kubernetes"] = "kubernetes"
    # By default the current context's.
    namespace: Line | None = None
    # Kueue's LocalQueue.
    queue: Line | None = None
    # Merged into the pods. It is given as a mapping, a file or a shipped template's name, or as a list of them.
    pod_template: Annotated[Manifest | None, BeforeValidator(read_pod_template)] = None
    # A name or a path in the image.
    python: Line | None = None
    # The part of the budget that is set aside for the pods to start.
    queue_wait: Duration | None = None

    shares_files: ClassVar[bool] = False
    starts_images: ClassVar[bool] = True

    @field_validator("namespace", "queue")
    @classmethod
    def _object_name(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", name):
            raise ValueError(f"'{name}' is no name in Kubernetes. Use up to 63 lower-case letters, digits and '-'.")
        return name

    @field_validator("container_options")
    @classmethod
    def _no_runtime_here(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        if options:
            raise ValueError("the kubelet starts the containers. Put what these options do in cluster.pod_template.")
        return options

    @model_validator(mode="after")
    def _with_templates_gpus(self) -> Self:
        """Make the template's count the default of `gpus`, so that it is planned for and checked on the nodes."""
        whole = sum(count for resource, count in gpus_in(self.pod_template).items() if resource.endswith("/gpu"))
        if whole and "gpus" not in self.model_fields_set:
            return self.model_copy(update={"gpus": whole})
        return self


_SPEC_OF_KIND: dict[str, type[ClusterSpec]] = {
    "local": LocalSpec,
    "slurm": SlurmSpec,
    "ssh": SshSpec,
    "kubernetes": KubernetesSpec,
}


def model_of_kind(section: object) -> type[ClusterSpec]:
    """Return the model with the keys of this section's kind. An unknown kind is left to the default one to refuse."""
    kind = str(section.get("kind")) if isinstance(section, Mapping) else "local"
    return _SPEC_OF_KIND.get(kind, LocalSpec)


def _validate_by_kind(given: object, info: ValidationInfo) -> ClusterSpec:
    return given if isinstance(given, ClusterSpec) else model_of_kind(given).model_validate(given, context=info.context)


AnyClusterSpec = Annotated[LocalSpec | SlurmSpec | SshSpec | KubernetesSpec, BeforeValidator(_validate_by_kind)]

"""What a container's command needs to know of the node that runs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ContainerHost:
    pass

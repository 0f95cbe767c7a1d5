"""What a container's command depends on, found on the node that runs it."""

from typing import TypedDict


class ContainerFacts(TypedDict):
    pass


def describe_container_host() -> ContainerFacts:
    return ContainerFacts()

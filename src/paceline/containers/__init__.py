"""Running commands in images: Docker, Podman, Apptainer and enroot."""

from paceline.containers.commands import ContainerCommand, container_command
from paceline.containers.runtimes import capture, pick_runtime

__all__ = ["ContainerCommand", "capture", "container_command", "pick_runtime"]

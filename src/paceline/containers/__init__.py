"""Running commands in images: Docker, Podman, Apptainer and enroot."""

from paceline.containers.commands import container_command
from paceline.containers.runtimes import capture, pick_runtime

__all__ = ["capture", "container_command", "pick_runtime"]

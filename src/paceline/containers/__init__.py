"""Running commands in images: Docker, Podman, Apptainer and enroot."""

from paceline.containers.commands import Contained, contain
from paceline.containers.here import capture, pick_runtime

__all__ = ["Contained", "capture", "contain", "pick_runtime"]

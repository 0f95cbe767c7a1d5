"""The short measurement of the nodes that preflight can run."""

from paceline.launch.launcher import Launcher
from paceline.records.base import Say


def check_node_speeds(launcher: Launcher, say: Say) -> None:
    """Measure the nodes if the spec asks for it. Raises BadNodes if one is slow."""

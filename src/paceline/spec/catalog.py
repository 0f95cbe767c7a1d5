"""The workloads that can be asked for by name."""

from functools import cache
from importlib.resources import files
from typing import Any

import yaml


@cache
def workload_catalog() -> dict[str, dict[str, Any]]:
    """Load the catalog's entries, as they would be typed in a spec. One may extend another."""
    entries: dict[str, dict[str, Any]] = {}
    for file in sorted(files(__package__).joinpath("workloads").iterdir(), key=lambda file: file.name):
        entries |= yaml.safe_load(file.read_bytes())
    # A name with a leading dot only holds YAML anchors.
    return {name: entry for name, entry in entries.items() if not name.startswith(".")}

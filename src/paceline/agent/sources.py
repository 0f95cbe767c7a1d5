"""Which source trees the workload's process imported from."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TypedDict


class SourceUse(TypedDict):
    imported: bool
    # The file that Python took in place of one of the tree's modules.
    hidden_by: str | None


def read_sources(trees: Sequence[str]) -> dict[str, SourceUse]:
    return {tree: _source_use(tree, trees) for tree in trees}


def merge_sources(earlier: dict[str, SourceUse], later: dict[str, SourceUse]) -> dict[str, SourceUse]:
    """Join two reports of one rank, which may come from different processes."""
    return {
        tree: SourceUse(
            imported=use["imported"] or earlier[tree]["imported"],
            hidden_by=use["hidden_by"] or earlier[tree]["hidden_by"],
        )
        for tree, use in later.items()
    }


def _source_use(tree: str, all_trees: Sequence[str]) -> SourceUse:
    """Find out whether a folder on the path was imported from, and whether one of its modules was hidden."""
    folder = os.path.realpath(tree)
    folders = tuple(os.path.join(os.path.realpath(each), "") for each in all_trees)  # noqa: PTH118 - for the slash.
    use = SourceUse(imported=False, hidden_by=None)
    for name, module in list(sys.modules.items()):
        # Through vars, since a lazy module would load on being asked.
        attributes = vars(module) if "." not in name and type(module) is type(sys) else {}
        places = [attributes["__file__"]] if attributes.get("__file__") else list(attributes.get("__path__", ()))
        if not places:
            continue
        own = PathFinder.find_spec(name, [folder]) if name != "__main__" else None
        loaded = [os.path.realpath(place) for place in places]
        inside = any(Path(place).is_relative_to(folder) for place in loaded) and (own or name == "__main__")
        linked = own and own.origin and os.path.realpath(own.origin) in loaded
        if inside or linked:
            use["imported"] = True
        elif own and own.origin and not loaded[0].startswith(folders):
            use["hidden_by"] = loaded[0]
    return use

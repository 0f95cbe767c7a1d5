"""Checks that each arm ran its own source."""

from collections.abc import Iterator

from paceline.launch.live import LiveLaunch
from paceline.launch.plan import source_trees


def wrong_source(live: LiveLaunch) -> Iterator[str]:
    """Yield a problem if a folder that only this arm has on its PYTHONPATH is not where its code came from."""
    spec, arm = live.plan.spec, live.plan.arm
    others = source_trees(spec, "candidate" if arm == "baseline" else "baseline")
    own = [tree for tree in source_trees(spec, arm) if tree not in others]
    for rank in live.ranks:
        uses = {tree: rank.usage["sources"][tree] for tree in own if rank.usage}
        for tree, use in uses.items():
            if use["hidden_by"]:
                yield (
                    f"The {arm}'s source tree {tree} never arrived: Python found {use['hidden_by']} first, so both "
                    "arms may have run the same source. A script's own folder comes before PYTHONPATH."
                )
                return
        if arm == "candidate" and uses and not any(use["imported"] for use in uses.values()):
            yield (
                f"The candidate's source tree {own[0]} never arrived: {rank.name} imported nothing from it, so both "
                "arms may have run the same source. Check the path, and that the command does not name another copy."
            )
            return

"""Which finished pairs still count once a slow node has been replaced."""

from collections.abc import Collection, Sequence
from itertools import groupby

from paceline.verdict.measures import Pair
from paceline.verdict.slow_nodes import find_slow_nodes


def without_held_up(pairs: Sequence[Pair], hosts: Collection[str]) -> list[Pair]:
    """Drop the pairs whose pace was set by a node that is no longer among `hosts`, as they can hide a regression."""

    def shows_slow_node(some: Sequence[Pair]) -> bool:
        return any(host not in hosts for host in find_slow_nodes([launch for pair in some for launch in pair]))

    kept = []
    for used, on_same_nodes in groupby(pairs, key=lambda pair: {rank.host for rank in pair.baseline.evidence}):
        stay = list(on_same_nodes)
        sizes = range(1, len(stay) + 1) if used.difference(hosts) else ()
        # It takes so many pairs to show the node, and as many to show that it was not yet slow.
        if window := next((size for size in sizes if shows_slow_node(stay[-size:])), None):
            del stay[-window:]
            while stay and (len(stay) < window or shows_slow_node(stay[-window:])):
                stay.pop()
        kept += stay
    return kept

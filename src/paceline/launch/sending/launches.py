"""What goes to the nodes before each launch, and what comes back after it besides its logs."""

from collections.abc import Sequence
from pathlib import Path

from paceline.frameworks.base import TIMELINE_FILE, Placement
from paceline.frameworks.function import answer_folder
from paceline.launch.live import LiveLaunch
from paceline.launch.nodes import NodeLost, Nodes
from paceline.launch.ranks.slot import RankSlot
from paceline.launch.sending.listing import list_paths
from paceline.launch.sources.proof import built_files


class LaunchFiles:
    """Makes up for the work folder that the nodes do not share. Where they do, it does nothing."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._caches: set[Path] = set()

    def send(self, place: Placement, slots: Sequence[RankSlot]) -> None:
        """Give all nodes a folder for the logs, and the same compile cache.

        Only the first node writes that, and ranks that disagree about a hit can deadlock.
        """
        if not (sender := self._nodes.sender):
            return
        for slot in slots:
            slot.log.touch()
            # Or else a node would write its log at this machine's path, outside its mirror.
            if str(logs := slot.log.parent.parent) not in sender.placed:
                sender.place(list_paths(logs, [str(logs)]), "fixed")
        cache, others = place.compile_cache, range(1, len(self._nodes.machines))
        if cache not in self._caches:
            self._caches.add(cache)
            sender.send_tree(cache, kind="plain")
        elif others and sender.fetch({0: [str(cache)]}):
            sender.send_tree(cache, others, kind="plain")

    def fetch(self, launch: LiveLaunch) -> None:
        """Bring back the files that an ended launch is judged and explained by."""
        if not (sender := self._nodes.sender):
            return
        spec, output = launch.plan.spec, launch.ranks[0].slot.work / launch.name
        results: dict[int, list[str]] = {0: [str(output / TIMELINE_FILE), *built_files(launch.plan)]}
        recordings: dict[int, list[str]] = {}
        for slot in (rank.slot for rank in launch.ranks):
            node = slot.rank // spec.cluster.processes
            results.setdefault(node, []).append(str(output / answer_folder(slot.rank)))
            recordings.setdefault(node, []).append(str(slot.profile_folder))
        try:
            sender.fetch(results)
            sender.fetch(recordings, secrets=[*spec.baseline.secrets, *spec.candidate.secrets])
        except NodeLost:
            # A launch that failed is stored all the same, for its diagnosis.
            if not launch.failure:
                raise

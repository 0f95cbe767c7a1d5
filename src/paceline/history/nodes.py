"""Each host's earlier speeds: one file for each measurement, in a folder for each stack, beside the runs' entries."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path

from paceline.history.database import history_folder
from paceline.history.entries import entry_id
from paceline.records.fleet.speeds import NODES_FORMAT, FigureKey, NodesEntry
from paceline.records.stack import PreparedStack
from paceline.stats.peers import usual_speed
from paceline.store.files import write_atomically


class NodeHistory:
    """The measurements that were made with one stack, under one name."""

    def __init__(self, stack: PreparedStack, name: str = "") -> None:
        settings = sorted((each.kind, each.name, each.value or "") for each in stack.settings)
        self.folder = history_folder() / "nodes" / entry_id(name, stack.identity, settings)
        # The files that are damaged, or of a later format.
        self.unread: list[Path] = []

    def add(self, figures: Mapping[FigureKey, float]) -> None:
        entry = NodesEntry(time=datetime.now(UTC), figures=tuple(figures.items()))
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"{entry.time:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(4)}.json"
        write_atomically(self.folder / name, entry.model_dump_json())

    def usual(self, hosts: Collection[str]) -> dict[FigureKey, float]:
        """Return the usual speeds of those of these hosts that have been measured often enough."""
        wanted, series = set(hosts), defaultdict(list)
        for file in sorted(self.folder.glob("*.json")):
            for key, value in self._read(file):
                if key.host in wanted:
                    series[key].append(value)
        return {key: usual for key, values in series.items() if (usual := usual_speed(values))}

    def _read(self, file: Path) -> tuple[tuple[FigureKey, float], ...]:
        try:
            entry = NodesEntry.model_validate_json(file.read_bytes())
        except (OSError, ValueError):
            entry = None
        if entry and entry.format <= NODES_FORMAT:
            return entry.figures
        self.unread.append(file)
        return ()

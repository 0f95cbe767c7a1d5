"""The history: one small file for each run, and an SQLite index of them that can always be made again.

Writers only rename a file into place, which is safe from many nodes at once, also on NFS. Readers keep the index.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from paceline.records.errors import InputError
from paceline.records.history import ENTRY_FORMAT, Entry
from paceline.store.files import write_atomically

LISTED = (
    *("id", "time", "workload", "stack", "platform", "verdict", "ratio"),
    *("value", "sustained_value", "unit", "costs", "nodes", "run"),
)
# Other columns need another name, as several versions of Paceline may share one history.
_INDEX = "index-2.sqlite"
_TABLE = f"CREATE TABLE IF NOT EXISTS entries ({', '.join(LISTED)}, file PRIMARY KEY, written, entry)"


def history_folder() -> Path:
    """Where the history is kept: PACELINE_HISTORY, or else the user's data folder."""
    home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "paceline" / "history"
    return Path(os.environ.get("PACELINE_HISTORY") or home).expanduser().absolute()


@dataclass(frozen=True)
class Selection:
    """Which entries to list. `workload` and `stack` are parts of names, in any case."""

    workload: str = ""
    stack: str = ""
    since: datetime | None = None


class History:
    """The entries in one history folder."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or history_folder()
        self._entries = self.folder / "entries"
        # The files that could not be read.
        self.damaged: list[Path] = []

    def add(self, entry: Entry) -> bool:
        """Write an entry, and return whether it is new."""
        self._entries.mkdir(parents=True, exist_ok=True)
        new = not (path := self._entries / f"{entry.id}.json").exists()
        write_atomically(path, entry.model_dump_json())
        return new

    def has(self, id: str) -> bool:
        return (self._entries / f"{id}.json").exists()

    def rows(self, selection: Selection) -> list[dict[str, Any]]:
        """List the `LISTED` fields of each entry, oldest first, without the cost of whole entries."""
        rows = (dict(zip(LISTED, row, strict=True)) for row in self._select(", ".join(LISTED), selection))
        return [row | {"costs": json.loads(row["costs"])} for row in rows]

    def entries(self, selection: Selection) -> list[Entry]:
        """Load whole entries, oldest first."""
        return [Entry.model_validate_json(text) for (text,) in self._select("entry", selection)]

    def drop_index(self) -> None:
        (self.folder / _INDEX).unlink(missing_ok=True)

    def _select(self, columns: str, selection: Selection) -> list[Any]:
        if not self._entries.is_dir():
            return []
        where = "instr(lower(workload), lower(?)) AND instr(lower(stack), lower(?)) AND time >= ?"
        values = selection.workload, selection.stack, _sortable_time(selection.since) if selection.since else ""
        query = f"SELECT {columns} FROM entries WHERE {where} ORDER BY time, id"
        try:
            return self._query(self.folder / _INDEX, query, values)
        except sqlite3.Error:  # Damaged, locked or read-only: the entries still have the answer.
            return self._query(":memory:", query, values)

    def _query(self, path: Path | str, query: str, values: tuple[str, ...]) -> list[Any]:
        """Bring the index at `path` up to date with the entries' files, and run a query on it."""
        self.damaged = []
        with closing(sqlite3.connect(path, timeout=10)) as index, index:
            # The folder is listed under the lock, or an older listing could undo a newer one.
            index.execute("BEGIN IMMEDIATE")
            index.execute(_TABLE)
            with os.scandir(self._entries) as listing:
                files = {(each.name, each.stat().st_mtime_ns) for each in listing if each.name.endswith(".json")}
            known = set(index.execute("SELECT file, written FROM entries"))
            index.executemany("DELETE FROM entries WHERE file = ? AND written = ?", known - files)
            marks = ", ".join("?" * (len(LISTED) + 3))
            index.executemany(f"INSERT INTO entries VALUES ({marks})", self._read(files - known))
            return index.execute(query, values).fetchall()

    def _read(self, files: set[tuple[str, int]]) -> Iterator[tuple[Any, ...]]:
        """Yield the index's row for each of these files that can be read."""
        for name, written in files:
            try:
                entry = Entry.model_validate_json(text := (self._entries / name).read_bytes())
            except (OSError, ValueError):
                self.damaged.append(self._entries / name)
                continue
            if entry.format > ENTRY_FORMAT:
                raise InputError(f"{self._entries / name} was written by a later Paceline. Upgrade this one.")
            shown = json.loads(text) | {"time": _sortable_time(entry.time), "nodes": ",".join(entry.nodes)}
            shown["costs"] = json.dumps(entry.costs)
            yield (*map(shown.get, LISTED), name, written, text)


def _sortable_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="microseconds")

"""Reads the tables that nccl-tests and rccl-tests print."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from paceline.frameworks.base import LogFormat
from paceline.records.steps import Size

_TYPE = r"(?:float|half|double|bfloat16|int8|int32|int64|uint8|uint32|uint64|f8e\dm\d|fp8_e\dm\d)"
_REDUCTION = r"(?: {1,9}(?:sum|prod|max|min|avg|mulsum|none))?"
_ROW = re.compile(rf"\b(\d{{1,18}}) {{1,20}}\d{{1,18}} {{1,20}}({_TYPE})({_REDUCTION}) ")
_CELL = re.compile(r"-?\d{1,18}(?:\.\d+)?(?:e[-+]?\d\d?)?|N/A")
# Time, algorithm and bus bandwidth, and wrong elements: out of place, then in place.
_COLUMNS = 8
# Bandwidths are printed with two decimals.
_ROUNDING = 0.02
# Only recent releases name their operation. scripts/mpi.py does it for all.
_NAME = re.compile(r"(?:# Collective test starting:|paceline: test \d+ of \d+ is) (?:\S*/)?(\w+?)(?:_perf)?\b")
_DEVICE = re.compile(r"# +Rank +(\d+) (?:Group +\d+ )?Pid +(\d+) on +(\S+)")
_THREADS = re.compile(r"# nThread (\d{1,4}) nGpus (\d{1,4})")
_HEADING = r"# (?:nThread \d|Collective test starting: | {1,3}Rank +\d)|paceline: test \d"


@dataclass
class PrintedTable:
    """What one run of one program printed."""

    operation: str = ""
    # Each GPU's number, and the ID and host of each process that has any.
    ranks: set[str] = field(default_factory=set)
    processes: set[tuple[str, str]] = field(default_factory=set)
    gpus_per_process: int = 1
    rows: list[Size] = field(default_factory=list)

    @property
    def listed_processes(self) -> int:
        """Count the processes whose devices are listed. In containers, several may have the same ID and host."""
        return max(len(self.processes), len(self.ranks) // self.gpus_per_process)


def read_tables(lines: Iterable[str]) -> list[PrintedTable]:
    """Split one log's lines into the tables that have rows."""
    tables: list[PrintedTable] = []
    table = PrintedTable()
    for line in lines:
        name = _NAME.search(line)
        if name or "# nThread " in line:
            if table.rows or table.ranks:
                table = PrintedTable()
            table.operation = name[1] if name else table.operation
            if threads := _THREADS.search(line):
                table.gpus_per_process = int(threads[1]) * int(threads[2]) or 1
        elif device := _DEVICE.search(line):
            table.ranks.add(device[1])
            table.processes.add((device[2], device[3]))
        elif row := _read_row(line):
            if not table.rows:
                tables.append(table)
            table.rows.append(row)
    for place, table in enumerate(tables, 1):
        evident = next((row.operation for row in table.rows if row.operation), "")
        operation = table.operation or evident or (f"table {place}" if place > 1 else "")
        table.rows = [replace(row, operation=operation, ranks=len(table.ranks) or None) for row in table.rows]
    return tables


def _read_row(line: str) -> Size | None:
    if not (row := _ROW.search(line)):
        return None
    cells = list(takewhile(_CELL.fullmatch, line[row.end() :].split(maxsplit=2 * _COLUMNS + 2)))
    # Until 2022 only some tests had a column for the root.
    cells = cells[1:] if len(cells) > _COLUMNS else cells
    if len(cells) < _COLUMNS or "N/A" in cells[:3] or not re.fullmatch(r"[\d.e+]+", cells[0]):
        return None
    wrong = cells[3::4] if len(cells) == _COLUMNS else cells[3:4]
    reduction = row[3].strip().removeprefix("none")
    # Only an all-reduce has a bus bandwidth above its algorithm's: by 2(n-1)/n on n GPUs.
    is_all_reduce = reduction and float(cells[2]) > 1.2 * float(cells[1]) + _ROUNDING
    return Size(
        bytes=int(row[1]),
        bus_gb_per_s=float(cells[2]),
        seconds=float(cells[0]) / 1e6,
        wrong=sum(int(float(count)) for count in wrong if count != "N/A"),
        operation="all_reduce" if is_all_reduce else "",
        dtype=row[2],
        reduction=reduction,
    )


def _parse(lines: Iterable[str]) -> Iterator[Size]:
    return (row for table in read_tables(lines) for row in table.rows)


# The empty `step` makes a row count as progress, and a heading not.
FORMAT = LogFormat(
    "nccl-tests",
    rf"{_TYPE}{_REDUCTION}(?: {{1,20}}-?\d[\d.e+-]{{0,12}}){{3}} (?P<step>)|(?P<heading>{_HEADING})",
    _parse,
)

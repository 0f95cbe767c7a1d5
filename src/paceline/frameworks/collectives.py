"""nccl-tests and rccl-tests, which share their flags and their table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from paceline.frameworks.base import Framework, Invocation, LogFormat, OptionError, Placement, count_option
from paceline.frameworks.launching import assignments, base_command
from paceline.records.steps import Size
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

_TYPE = r"(?:float|half|double|bfloat16|int8|int32|int64|uint8|uint32|uint64|f8e\dm\d|fp8_e\dm\d)"
_OPERATION = r"(?: {1,9}(?:sum|prod|max|min|avg|mulsum|none))?"
_ROW = re.compile(rf"\b(\d{{1,18}}) {{1,20}}\d{{1,18}} {{1,20}}{_TYPE}{_OPERATION} ")
_CELL = re.compile(r"-?\d{1,18}(?:\.\d+)?(?:e[-+]?\d\d?)?|N/A")
# Time, algorithm and bus bandwidth, and wrong elements: out of place, then in place.
_COLUMNS = 8
_DEFAULTS: Options = {"minbytes": "1M", "maxbytes": "1G", "stepfactor": 4, "run_cycles": 10, "check": 1}


def _parse(lines: Iterable[str]) -> Iterator[Size]:
    for line in lines:
        if not (row := _ROW.search(line)):
            continue
        cells = list(takewhile(_CELL.fullmatch, line[row.end() :].split(maxsplit=2 * _COLUMNS + 2)))
        # Until 2022 only some tests had a column for the root.
        cells = cells[1:] if len(cells) > _COLUMNS else cells
        if len(cells) < _COLUMNS or "N/A" in cells[:3] or not re.fullmatch(r"[\d.e+]+", cells[0]):
            continue
        wrong = cells[3::4] if len(cells) == _COLUMNS else cells[3:4]
        yield Size(
            bytes=int(row[1]),
            bus_gb_per_s=float(cells[2]),
            seconds=float(cells[0]) / 1e6,
            wrong=sum(int(float(count)) for count in wrong if count != "N/A"),
        )


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    count_option(workload.options, "run_cycles")
    if cluster.ranks > 1:
        raise OptionError(
            f"{workload.framework} needs MPI to join processes, and this cluster has {cluster.ranks}. "
            "Use one node and one process, or run it with mpirun and give the logs to 'paceline compare'."
        )


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    options = _DEFAULTS | {"ngpus": len(placement.gpus) or 1} | workload.options
    return Invocation((*base_command(workload, placement, "all_reduce_perf"), *assignments(options)))


FORMAT = LogFormat("nccl-tests", rf"{_TYPE}{_OPERATION}(?: {{1,20}}-?\d[\d.e+-]{{0,12}}){{3}} ", _parse)
FRAMEWORK = Framework("nccl-tests", (FORMAT,), invoke=_invoke, check=_check)
RCCL_TESTS = replace(FRAMEWORK, name="rccl-tests")

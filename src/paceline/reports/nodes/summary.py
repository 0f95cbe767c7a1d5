"""The tables and sentences about measured nodes, and their summary for a terminal."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from rich.console import RenderableType

from paceline.records.fleet.speeds import NodesResult, SpeedName, speed_text
from paceline.records.stack import PreparedStack
from paceline.reports.tables import Table
from paceline.reports.terminal import tables_summary
from paceline.reports.wording import count
from paceline.spec.cluster import ClusterSpec
from paceline.stats.pairings import CONFIRMING_ROUNDS, Round

LABELS: dict[SpeedName, str] = {"matmul": "Matrix products", "memory": "Memory bandwidth", "network": "Links"}
_MOST_LINES = 12


def nodes_summary(result: NodesResult) -> RenderableType:
    ends = [f"Report: {result.report}"] if result.report else []
    lines = [*coverage(result), *result.notes, *remedy(result), *ends]
    headline = "\n".join([result.headline, *(f"  {line}" for line in finding_lines(result, _MOST_LINES))])
    return tables_summary(headline, [speeds_table(result)], lines)


def finding_lines(result: NodesResult, limit: int) -> list[str]:
    lines = [*(part.text for part in result.slow), *(f"Not confirmed: {part.text}" for part in result.doubtful)]
    if len(lines) > limit:
        return [*lines[:limit], f"nodes.json has {len(lines) - limit:,} more."]
    return lines


def remedy(result: NodesResult) -> list[str]:
    diagnosis = result.diagnosis
    return list(filter(None, (diagnosis.meaning, diagnosis.remedy))) if diagnosis else []


def speeds_table(result: NodesResult) -> Table:
    """Tabulate the range of each measure, and where it is lowest."""
    devices = {f"{each.host}, device {each.device}": each for each in result.devices}
    figures: dict[SpeedName, dict[str, float]] = {
        "matmul": {place: each.matmul.value for place, each in devices.items()},
        "memory": {place: each.memory.value for place, each in devices.items()},
        "network": {" and ".join(each.hosts): each.speed.value for each in result.links},
    }
    rows = []
    for name, values in figures.items():
        if values:
            speeds = (speed_text(name, pick(values.values())) for pick in (median, max, min))
            rows.append((LABELS[name], *speeds, min(values, key=values.__getitem__)))
    return Table(("Measure", "Median", "Highest", "Lowest", "Lowest at"), rows, ("Median", "Highest", "Lowest"))


def coverage(result: NodesResult) -> Iterator[str]:
    """Yield a sentence on which links were measured, and which never were."""
    if not result.links:
        return
    more = f", and {result.confirming_rounds} more to confirm" if result.confirming_rounds else ""
    pairs = count(math.comb(len(result.hosts), 2), "pair")
    text = f"Measured {len(result.links):,} of {pairs} of nodes in {count(result.rounds, 'round')}{more}."
    if result.unmeasured_pairs:
        text += " The other pairs were never measured, so a fault between two such nodes alone would not show."
    yield text


def plan_lines(
    cluster: ClusterSpec, request: Sequence[str], stack: PreparedStack, swaps: Sequence[str], rounds: Sequence[Round]
) -> Iterator[str]:
    """Yield what a dry run prints."""
    yield f"cluster   {cluster.kind}, nodes: {cluster.nodes}, processes on each: {cluster.processes}"
    yield from (f"{'' if index else 'request':10}{line}" for index, line in enumerate(request))
    yield from (f"setup     {command}" for command in cluster.setup)
    yield f"stack     {stack.image.label if stack.image else stack.python}"
    yield from (f"swap      {line}" for line in swaps)
    yield from (f"note      {note}" for note in stack.notes)
    yield "devices   the matrix products and memory bandwidth of each"
    if rounds:
        pairs = f"{sum(map(len, rounds)):,} of {count(math.comb(cluster.nodes, 2), 'pair')}"
        yield f"links     {pairs} in {count(len(rounds), 'round')}, and up to {CONFIRMING_ROUNDS} more for suspects"
    yield "Dry run: nothing was started."

"""What the points of a matrix say together: which candidate is fastest, and how the arms scale."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter

from paceline.records.base import ARMS, Arm
from paceline.records.counts import count
from paceline.records.phrases import change
from paceline.records.result import AxisValues, Cause, GateResult, RankedPoint, RunResult, Scaling, Verdict

NODES = "cluster.nodes"
_BY_SPEED = (None, Cause.SLOWDOWN, Cause.STALLS)
_SAME_WORK_A_NODE = "Efficiency takes each node to do the same work at every size, as the program reports no batch."

Each = TypeVar("Each", GateResult, RunResult)


class _Speed(NamedTuple):
    """A figure that stays the same at every size if scaling is perfect."""

    unit: str
    value: float


def varies_candidate(key: str) -> bool:
    return key.partition(".")[0] == "candidate"


def rank_candidates(results: Sequence[GateResult]) -> tuple[RankedPoint, ...]:
    """Rank the points that differ only in their candidate or, if none do, all points by how their candidate fares."""
    has_candidates = any(varies_candidate(key) for result in results for key in result.point or ())
    fields = _split(results, lambda key: varies_candidate(key) or not has_candidates)
    return tuple(standing for _, field in fields for standing in _rank(field))


def find_scaling(results: Sequence[Each]) -> tuple[Scaling, ...]:
    """Describe each sweep over the number of nodes that has figures for two sizes or more."""
    swept = [result for result in results if NODES in (result.point or ())]
    sweeps = (_scaling(point, sweep) for point, sweep in _split(swept, lambda key: key == NODES))
    return tuple(filter(None, sweeps))


def _split(results: Sequence[Each], may_differ: Callable[[str], bool]) -> Iterator[tuple[AxisValues, list[Each]]]:
    """Group the results that agree on all other axes, and yield each group with those axes' values."""
    groups: dict[str, tuple[AxisValues, list[Each]]] = {}
    for result in results:
        shared = {key: value for key, value in (result.point or {}).items() if not may_differ(key)}
        groups.setdefault(repr(shared), (shared, []))[1].append(result)
    yield from groups.values()


def _has_speed(result: GateResult) -> bool:
    return bool(result.ratio and result.verdict != Verdict.INVALID and result.cause in _BY_SPEED)


def _rank(field: Sequence[GateResult]) -> Iterator[RankedPoint]:
    ranked = sorted(filter(_has_speed, field), key=lambda result: -(result.ratio or 0))
    for rank, result in enumerate(ranked, 1):
        best, own = ranked[0].interval, result.interval
        yield RankedPoint(
            point=result.point or {},
            rank=rank,
            verdict=result.verdict,
            ratio=result.ratio,
            interval=own,
            behind_best=bool(best and own and own[1] < best[0]),
        )
    for result in field:
        if not _has_speed(result):
            yield RankedPoint(point=result.point or {}, rank=None, verdict=result.verdict)


def _nodes(result: GateResult | RunResult) -> int:
    """Read a point's size, which is as it was typed, in the way that its spec did."""
    assert result.point
    return TypeAdapter(int).validate_python(result.point[NODES])


def _scaling(point: AxisValues, sweep: Sequence[Each]) -> Scaling | None:
    measured = [(result, speeds) for result in sorted(sweep, key=_nodes) if (speeds := _speeds(result))]
    if not measured:
        return None
    smallest, reference = measured[0]
    unit = reference["baseline"].unit
    measured = [(result, speeds) for result, speeds in measured if speeds["baseline"].unit == unit]
    if _nodes(largest := measured[-1][0]) == _nodes(smallest):
        return None
    efficiency = {arm: tuple(speeds[arm].value / reference[arm].value for _, speeds in measured) for arm in reference}
    kept = " and ".join(f"the {arm} keeps {each[-1]:.0%}" for arm, each in efficiency.items())
    sentences = [f"From {_nodes(smallest)} to {_nodes(largest)} nodes, {kept} of its speed per node."]
    grows = None
    if isinstance(smallest, GateResult) and isinstance(largest, GateResult):
        grows, sentence = _growth(smallest, largest)
        sentences.append(sentence)
    if unit in ("steps/s", "s"):
        sentences.append(_SAME_WORK_A_NODE)
    if left_out := sorted({*map(_nodes, sweep)} - {_nodes(result) for result, _ in measured}):
        sentences.append(f"There is no figure for {', '.join(count(nodes, 'node') for nodes in left_out)}.")
    nodes = tuple(_nodes(result) for result, _ in measured)
    return Scaling(point=point, nodes=nodes, efficiency=efficiency, regression_grows=grows, text=" ".join(sentences))


def _speeds(result: GateResult | RunResult) -> dict[Arm, _Speed]:
    """Return each arm's speed per node, or nothing if the result has none that can be trusted."""
    if isinstance(result, RunResult):
        speed = _speed_alone(result) if result.ok else None
        return {"baseline": speed} if speed else {}
    if not (_has_speed(result) and result.measures):
        return {}
    # Of a collective test, that is the largest message.
    measure = [each for each in result.measures if each.unit == result.measures[0].unit][-1]
    if not (value := measure.sustained_baseline or measure.baseline):
        return {}
    value = {"s": 1 / value, "samples/s": value / _nodes(result)}.get(measure.unit, value)
    # The ratio is of pairs, and so more exact than the candidate's own figure.
    return dict(zip(ARMS, (_Speed(measure.unit, value), _Speed(measure.unit, value * measure.ratio)), strict=True))


def _speed_alone(result: RunResult) -> _Speed | None:
    step = result.sustained_step_seconds or result.step_seconds
    figures = {
        "GB/s": result.sizes[-1].bus_gb_per_s if result.sizes else None,
        "tokens/s/device": result.sustained_tokens_per_s_per_device or result.tokens_per_s_per_device,
        "steps/s": 1 / step if step else None,
        "s": 1 / result.wall_seconds if result.wall_seconds else None,
    }
    return next((_Speed(unit, value) for unit, value in figures.items() if value), None)


def _growth(smallest: GateResult, largest: GateResult) -> tuple[bool | None, str]:
    """Say whether the candidate loses more at the largest size. The two gates' errors are independent."""
    assert smallest.ratio and largest.ratio
    figures = " and ".join(
        f"{change(each.ratio or 1)} on {count(_nodes(each), 'node')}" for each in (smallest, largest)
    )
    if not (smallest.interval and largest.interval):
        return None, f"The candidate is {figures}, with too few pairs to compare those."
    growth = math.log(smallest.ratio / largest.ratio)
    # The upper ends are far out, so that the whole matrix has few false alarms. The lower ones show the error.
    margin = math.hypot(math.log(smallest.ratio / smallest.interval[0]), math.log(largest.ratio / largest.interval[0]))
    if largest.verdict == Verdict.PASS:
        return False, f"No regression grows with scale: the candidate is {figures}."
    if growth > margin and largest.interval[1] < 1:
        return True, f"The regression grows with scale: the candidate is {figures}."
    if growth + margin < largest.tolerance:
        return False, f"The regression does not grow with scale: the candidate is {figures}."
    return None, f"The candidate is {figures}. Within their intervals, a regression may or may not grow with scale."

"""The table of what a gate compares, and how a pair of launches is reduced to an estimate of each row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paceline.records.launch import Launch
from paceline.records.result import Stall
from paceline.records.steps import Step
from paceline.stats.pair import PairEstimate, estimate_pair
from paceline.stats.steady import steady_steps


class Sample(NamedTuple):
    """One observation of a launch."""

    # The number of its step or cycle, by which it is matched with the other arm's.
    number: int
    # In the row's unit. None if the launch does not say.
    value: float | None
    # If both arms have this, it is compared in place of `value`: the time of a fixed piece of work, known more exactly.
    seconds: float | None = None
    # For a row that gives several measures, such as one for each message size: this one's name.
    label: str = ""


@dataclass(frozen=True)
class MeasureRow:
    """One row of the table: what to compare, and how to take its samples from a launch."""

    name: str
    unit: str
    better: Literal["higher", "lower"]
    # Is also told whether the arms do the same work.
    samples: Callable[[Launch, bool], Iterator[Sample]]
    # Whether the samples are consecutive steps, among which stalls can be found.
    by_step: bool = True


def _step_samples(launch: Launch, same_work: bool, rate: Callable[[Step], float | None]) -> Iterator[Sample]:
    # On the hook's clock, a step's tokens are a rounded estimate. Equal work needs none.
    by_clock = same_work and launch.clock == "hook"
    for step in steady_steps(launch.steps, launch.dropped):
        yield Sample(step.step, rate(step), step.seconds if by_clock else None)


def _tokens_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(launch, same_work, lambda step: step.tokens_per_s_per_device)


def _steps_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(launch, same_work, lambda step: 1 / step.seconds if same_work and step.seconds else None)


def _samples_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(
        launch, same_work, lambda step: step.batch / step.seconds if step.batch and step.seconds else None
    )


def _bus_bandwidth(launch: Launch, same_work: bool) -> Iterator[Sample]:
    cycles: Counter[int] = Counter()
    for size in sorted(launch.sizes, key=lambda size: size.bytes):
        if size.bytes and size.seconds > 0:
            # The time is compared, because the bandwidth of a small message is printed as 0.00.
            yield Sample(cycles[size.bytes], size.bus_gb_per_s, size.seconds, f"{size.bytes} bytes")
            cycles[size.bytes] += 1


# A row counts if every pair has its samples. Of rows with one name, only the first that counts is used.
MEASURES = (
    MeasureRow("bandwidth", "GB/s", "higher", _bus_bandwidth, by_step=False),
    MeasureRow("throughput", "tokens/s/device", "higher", _tokens_per_second),
    MeasureRow("throughput", "steps/s", "higher", _steps_per_second),
    MeasureRow("throughput", "samples/s", "higher", _samples_per_second),
)


class Pair(NamedTuple):
    baseline: Launch
    candidate: Launch


@dataclass
class Series:
    """One measure over all pairs."""

    name: str
    unit: str
    estimates: list[PairEstimate] = field(default_factory=list)
    # Every scored value, in `unit`.
    baseline: list[float] = field(default_factory=list)
    candidate: list[float] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)


def complete_pairs(launches: Sequence[Launch]) -> list[Pair]:
    """List the pairs in which both launches ran to their end."""
    done = {(launch.pair, launch.arm): launch for launch in launches if not launch.failure}
    numbers = sorted(pair for pair, arm in done if arm == "baseline" and (pair, "candidate") in done)
    return [Pair(done[pair, "baseline"], done[pair, "candidate"]) for pair in numbers]


def collect_series(pairs: Sequence[Pair], *, same_work: bool) -> list[Series]:
    """Collect the series of each row that counts. There is none if the launches have no figure in common."""
    found: dict[str, list[Series]] = {}
    for row in MEASURES:
        if row.name not in found and (series := _series_of_row(row, pairs, same_work)):
            found[row.name] = series
    return [each for series in found.values() for each in series]


def _series_of_row(row: MeasureRow, pairs: Sequence[Pair], same_work: bool) -> list[Series]:
    """Return the row's series, or none if some pair lacks its samples."""
    found: dict[str, Series] = {}
    for pair in pairs:
        baseline, candidate = (_by_label(row.samples(launch, same_work)) for launch in pair)
        if not (labels := [label for label in baseline if label in candidate]):
            return []
        for label in labels:
            series = found.setdefault(label, Series(label or row.name, row.unit))
            if not _add_pair(series, row, pair, baseline[label], candidate[label]):
                return []
    return list(found.values())


def _by_label(samples: Iterator[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    return groups


def _add_pair(series: Series, row: MeasureRow, pair: Pair, baseline: list[Sample], candidate: list[Sample]) -> bool:
    """Add one pair's estimate, values and stalls to the series. Returns False if a figure is missing."""
    matches = _match(baseline, candidate)
    costs = [cost for match in matches if (cost := _costs(row, *match))]
    if len(costs) < len(matches):
        return False
    estimate = estimate_pair([cost for cost, _ in costs], [cost for _, cost in costs], stalls=row.by_step)
    series.estimates.append(estimate)
    if row.by_step:
        # Steps differ from each other, so only those that both arms have enter the medians.
        baseline, candidate = [sample for sample, _ in matches], [sample for _, sample in matches]
    series.baseline += [sample.value or 0 for sample in baseline]
    series.candidate += [sample.value or 0 for sample in candidate]
    series.stalls += [Stall(launch=pair.baseline.name, step=baseline[at].number) for at in estimate.baseline_stalls]
    series.stalls += [Stall(launch=pair.candidate.name, step=candidate[at].number) for at in estimate.candidate_stalls]
    return True


def _match(baseline: Sequence[Sample], candidate: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """Match samples by number, or by position where the launches hardly overlap, as resumed jobs do not."""
    by_number = {sample.number: sample for sample in candidate}
    matches = [(sample, by_number[sample.number]) for sample in baseline if sample.number in by_number]
    if 2 * len(matches) >= min(len(baseline), len(candidate)):
        return matches
    return list(zip(baseline, candidate, strict=False))


def _costs(row: MeasureRow, baseline: Sample, candidate: Sample) -> tuple[float, float] | None:
    """Turn two matching samples into costs, of which less is better. Returns None if a figure is missing."""
    if baseline.value is None or candidate.value is None:
        return None
    if baseline.seconds and candidate.seconds:
        return baseline.seconds, candidate.seconds
    if not (baseline.value and candidate.value):
        return None
    if row.better == "lower":
        return baseline.value, candidate.value
    return 1 / baseline.value, 1 / candidate.value

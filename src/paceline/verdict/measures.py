"""The table of what a gate compares, and how a pair of launches is reduced to an estimate of each row."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from paceline.records.launch import Launch
from paceline.records.result import Stall
from paceline.records.steps import Size, Step, by_measure
from paceline.stats.pair import PairEstimate, estimate_cycles, estimate_pair
from paceline.stats.steady import steady_steps
from paceline.verdict.timing import Timed, time_pair

_NOTABLE_ROUNDING = 0.002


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
    # The share of `value` by which printing may have moved it.
    rounding: float | None = None


@dataclass(frozen=True)
class MeasureRow:
    """One row of the table: what to compare, and how to take its samples from a launch."""

    name: str
    unit: str
    better: Literal["higher", "lower"]
    # Is also told whether the arms do the same work. It is called on each launch as it is, for the medians, and on
    # its scored steps with the seconds that really passed, for the verdict.
    samples: Callable[[Launch, bool], Iterator[Sample]]
    # Whether the samples are consecutive steps, among which stalls can be found.
    by_step: bool = True


def _step_samples(
    launch: Launch, same_work: bool, rate: Callable[[Step], float | None], rounding: float | None
) -> Iterator[Sample]:
    # On the hook's clock, a step's tokens are a rounded estimate. Equal work needs none.
    by_clock = same_work and launch.clock == "hook"
    for step in steady_steps(launch.steps, launch.dropped):
        yield Sample(step.step, rate(step), step.seconds if by_clock else None, rounding=None if by_clock else rounding)


def _tokens_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(
        launch, same_work, lambda step: step.tokens_per_s_per_device, launch.rounding.tokens_per_s_per_device
    )


def _steps_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(
        launch,
        same_work,
        lambda step: 1 / step.seconds if same_work and step.seconds else None,
        launch.rounding.seconds,
    )


def _samples_per_second(launch: Launch, same_work: bool) -> Iterator[Sample]:
    return _step_samples(
        launch,
        same_work,
        lambda step: step.batch / step.seconds if step.batch and step.seconds else None,
        launch.rounding.seconds,
    )


def _bus_bandwidth(launch: Launch, same_work: bool) -> Iterator[Sample]:
    for name, cycles in timed_sizes(launch).items():
        for cycle, size in enumerate(cycles):
            # The time is compared, because the bandwidth of a small message is printed as 0.00.
            yield Sample(cycle, size.bus_gb_per_s, size.seconds, name)


def timed_sizes(launch: Launch) -> dict[str, list[Size]]:
    """Return the cycles of each measure of a collective test. A row without bytes or time measures nothing."""
    return by_measure([size for size in launch.sizes if size.bytes and size.seconds > 0])


def _wall_time(launch: Launch, same_work: bool) -> Iterator[Sample]:
    if launch.timing and launch.timing.whole and launch.run_seconds:
        yield Sample(0, launch.run_seconds)


def _reported(better: Literal["higher", "lower"], launch: Launch, same_work: bool) -> Iterator[Sample]:
    # Only a launch that runs to its end without turns has timed itself fairly.
    if launch.timing and launch.timing.whole:
        for name, value in launch.reported.get(better, {}).items():
            yield Sample(0, value, label=f"reported {name}")


# A row counts if every pair has its samples. Of rows with one name, only the first that counts is used.
MEASURES = (
    MeasureRow("bandwidth", "GB/s", "higher", _bus_bandwidth, by_step=False),
    MeasureRow("throughput", "tokens/s/device", "higher", _tokens_per_second),
    MeasureRow("throughput", "steps/s", "higher", _steps_per_second),
    MeasureRow("throughput", "samples/s", "higher", _samples_per_second),
    MeasureRow("wall time", "s", "lower", _wall_time, by_step=False),
    MeasureRow("reported rate", "", "higher", partial(_reported, "higher"), by_step=False),
    MeasureRow("reported time", "", "lower", partial(_reported, "lower"), by_step=False),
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
    # Every steady value, in `unit`.
    baseline: list[float] = field(default_factory=list)
    candidate: list[float] = field(default_factory=list)
    # Each pair's work over elapsed time in the baseline and in the candidate, in `unit`.
    sustained: list[tuple[float, float]] = field(default_factory=list)
    stalls: list[Stall] = field(default_factory=list)
    # The candidate's step number at each place.
    steps: dict[int, int] = field(default_factory=dict)
    # How many steps were timed in each arm. A lap holds several.
    timed_steps: int = 0
    # Why its figures are less exact than their noise suggests.
    doubts: list[str] = field(default_factory=list)
    # How far the programs' claims were taken on trust.
    trusted: list[str] = field(default_factory=list)

    def extend(self, other: "Series") -> None:
        """Append the same measure of further pairs."""
        self.estimates += other.estimates
        self.baseline += other.baseline
        self.candidate += other.candidate
        self.sustained += other.sustained
        self.stalls += other.stalls
        self.steps |= other.steps
        self.timed_steps += other.timed_steps
        self.doubts += other.doubts
        self.trusted += other.trusted


def complete_pairs(launches: Sequence[Launch]) -> list[Pair]:
    """List the pairs in which both launches ran to their end."""
    done = {(launch.pair, launch.arm): launch for launch in launches if not (launch.failure or launch.survey)}
    numbers = sorted(pair for pair, arm in done if arm == "baseline" and (pair, "candidate") in done)
    return [Pair(done[pair, "baseline"], done[pair, "candidate"]) for pair in numbers]


class Collector:
    """Collects the series of pairs. It reduces each pair only once, as a gate judges them all after every new one."""

    def __init__(self, *, same_work: bool) -> None:
        self.same_work = same_work
        # By the names of the pair's launches.
        self._timed: dict[tuple[str, str], Timed] = {}
        self._reduced: dict[tuple[str, str, MeasureRow], list[Series]] = {}

    def collect(self, pairs: Sequence[Pair]) -> list[Series]:
        """Collect the series of each row that counts. There is none if the launches have no figure in common."""
        found: dict[str, list[Series]] = {}
        for row in MEASURES:
            if row.name not in found and (series := self._series_of_row(row, pairs)):
                found[row.name] = series
        return [each for series in found.values() for each in series]

    def _series_of_row(self, row: MeasureRow, pairs: Sequence[Pair]) -> list[Series]:
        """Return the row's series, or none if some pair lacks its samples."""
        found: dict[str, Series] = {}
        for pair in pairs:
            names = pair.baseline.name, pair.candidate.name
            if names not in self._timed:
                self._timed[names] = time_pair(*pair)
            if (key := (*names, row)) not in self._reduced:
                self._reduced[key] = _reduce(row, pair, self._timed[names], self.same_work)
            if not self._reduced[key]:
                return []
            for part in self._reduced[key]:
                found.setdefault(part.name, Series(part.name, part.unit)).extend(part)
        return list(found.values())


def _reduce(row: MeasureRow, pair: Pair, timed: Timed, same_work: bool) -> list[Series]:
    """Return the row's series for one pair, or none if it lacks the samples."""
    claimed = [_by_label(row.samples(launch, same_work)) for launch in pair]
    baseline, candidate = (_by_label(row.samples(launch, same_work)) for launch in timed.launches)
    found = []
    for label in [label for label in baseline if label in candidate]:
        series = Series(label or row.name, row.unit)
        if not _add_estimate(series, row, pair, timed, _match(baseline[label], candidate[label])):
            return []
        _add_values(series, row, claimed[0][label], claimed[1][label])
        found.append(series)
    return found


def _by_label(samples: Iterator[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    return groups


def _add_estimate(
    series: Series, row: MeasureRow, pair: Pair, timed: Timed, matches: list[tuple[Sample, Sample]]
) -> bool:
    """Add one pair's estimate and its stalls to the series. Returns False if a figure is missing."""
    costs = [cost for match in matches if (cost := _costs(row, *match))]
    if len(costs) < len(matches):
        return False
    baseline, candidate = zip(*costs, strict=True)
    if not row.by_step:
        series.estimates.append(estimate_cycles(baseline, candidate))
        return True
    # Places are counted in the baseline's launch, so that jobs which were resumed at other steps line up.
    place_of = {step.step: place for place, step in enumerate(pair.baseline.steps)}
    by_place = {place_of[match[0].number]: match for match in matches}
    rounding = -sum(math.log1p(-min(0.99, sample.rounding or 0)) for sample in matches[0])
    estimate = estimate_pair(baseline, candidate, places=list(by_place), doubt=rounding + timed.doubt)
    series.estimates.append(estimate)
    series.sustained.append((_sustained(row, matches, 0), _sustained(row, matches, 1)))
    series.steps |= {place: match[1].number for place, match in by_place.items()}
    series.timed_steps += len(matches) * (pair.candidate.timing.lap if pair.candidate.timing else 1)
    shares = dict(estimate.stalls)
    for place, share in shares.items():
        # Consecutive ones count once.
        if share * shares.get(place - 1, 0) <= 0:
            arm = int(share > 0)
            series.stalls.append(Stall(launch=pair[arm].name, step=by_place[place][arm].number))
    if timed.why:
        series.doubts.append(timed.why)
    if timed.trusted:
        series.trusted.append(timed.trusted)
    if rounding > _NOTABLE_ROUNDING:
        series.doubts.append(
            f"The logs print too few digits: their rounding alone can move the ratio by {math.expm1(rounding):.1%}. "
            "Print more digits or, for the same work, tokens/s or timestamps."
        )
    return True


def _sustained(row: MeasureRow, matches: Sequence[tuple[Sample, Sample]], arm: int) -> float:
    """Average one arm's values so that each step counts by its time."""
    values = [match[arm].value or 0 for match in matches]
    return fmean(values) if row.better == "lower" or not all(values) else 1 / fmean(1 / value for value in values)


def _add_values(series: Series, row: MeasureRow, baseline: list[Sample], candidate: list[Sample]) -> None:
    if row.by_step:
        # Steps differ from each other, so only those that both arms have enter the medians.
        matches = _match(baseline, candidate)
        baseline, candidate = [sample for sample, _ in matches], [sample for _, sample in matches]
    series.baseline += [sample.value or 0 for sample in baseline]
    series.candidate += [sample.value or 0 for sample in candidate]


def _match(baseline: Sequence[Sample], candidate: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    before, after = ({sample.number: sample for sample in samples} for samples in (baseline, candidate))
    return [(before[first], after[second]) for first, second in match_numbers(list(before), list(after))]


def match_numbers(baseline: Sequence[int], candidate: Sequence[int]) -> list[tuple[int, int]]:
    """Match equal numbers, or match by position where the launches hardly overlap, as resumed jobs do not."""
    shared = set(baseline) & set(candidate)
    if 2 * len(shared) >= min(len(baseline), len(candidate)):
        return [(number, number) for number in baseline if number in shared]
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

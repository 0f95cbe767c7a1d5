"""Says what the GPUs' telemetry means for a result. It changes no verdict."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median_high
from typing import NamedTuple

from paceline.records.base import ARMS, Arm
from paceline.records.fleet.telemetry import ArmTelemetry, GpuTelemetry
from paceline.records.launch import Launch
from paceline.records.phrases import first_few, ranges
from paceline.records.result import Judged, RunResult, Verdict
from paceline.stats.steady import summarise
from paceline.verdict.measures import complete_pairs

# Each GPU's records, by its host and index.
ByGpu = Mapping[tuple[str, int], Sequence[GpuTelemetry]]

# An instant's power or clock is far from the mean. So many of a GPU are needed to compare it, and to show it.
_FEWEST_SAMPLES, _FEWEST_SHOWN = 10, 5
# Shares of the time. A GPU under the first was only visible, and one under the second may lower its clock to rest.
_WORKING, _LOADED = 0.02, 0.5
# A slowdown's flag may also be up for a moment while the clock changes.
_SLOWED_SHARE, _SLOWED_SAMPLES = 0.05, 2
# Healthy GPUs at their power cap differ from each other by some percent. A gap must also be so many standard errors.
_UNDER_PEERS, _BETWEEN_ARMS, _ERRORS = 0.1, 0.05, 4
_SLOWDOWNS = {
    "thermal_slowdown": "Heat slowed {gpus} for {share} of a launch{heat}. Have the cooling checked.",
    "hardware_slowdown": "A hardware slowdown held back {gpus} for {share} of a launch. Have the power supply checked.",
}


class MeanClock(NamedTuple):
    mhz: float
    # Its standard error.
    error: float


def with_telemetry(result: Judged, launches: Sequence[Launch]) -> Judged:
    """Add the GPUs' figures and tokens per joule to a result, and notes on throttled GPUs."""
    if not any(launch.telemetry for launch in launches):
        return result
    figures: dict[str, object]
    clock_notes: list[str]
    if isinstance(result, RunResult):
        sound = [launch for launch in launches if result.ok and not (launch.failure or launch.survey)]
        figures = {"telemetry": _summary(sound), "tokens_per_joule": _tokens_per_joule(sound)}
        clock_notes = list(_under_peers([sound]))
    else:
        pairs = complete_pairs(launches) if result.verdict != Verdict.INVALID else []
        arms: dict[Arm, list[Launch]] = {arm: [getattr(pair, arm) for pair in pairs] for arm in ARMS}
        figures = {
            "telemetry": {arm: summary for arm, own in arms.items() if (summary := _summary(own))},
            "tokens_per_joule": {arm: figure for arm, own in arms.items() if (figure := _tokens_per_joule(own))},
        }
        clock_notes = [*_under_peers(arms.values()), *_between_arms(arms)]
    return result.model_copy(update=figures | {"notes": (*result.notes, *_slowdowns(launches), *clock_notes)})


def _summary(launches: Sequence[Launch]) -> ArmTelemetry | None:
    """Sum up one arm's working GPUs, from its steady steps if those were read often enough."""
    for steady, chosen in ((True, _steady(launches)), (False, launches)):
        gpus = _by_gpu(chosen, _worked)
        if any(sum(record.samples for record in own) >= _FEWEST_SHOWN for own in gpus.values()):
            records = [record for own in gpus.values() for record in own]
            return ArmTelemetry(
                gpus=max(sum(map(_worked, launch.telemetry)) for launch in chosen),
                steady=steady,
                clock_mhz=_mean(records, "clock_mhz"),
                watts=_mean(records, "watts"),
                peak_celsius=_hottest(records),
            )
    return None


def _tokens_per_joule(launches: Sequence[Launch]) -> float | None:
    """Divide one GPU's sustained throughput by its mean power, over the launches in which both are known."""
    rates, watts, samples = [], [], 0
    for launch in _steady(launches):
        rate, gpus = summarise(launch.steps, launch.dropped).sustained_tokens_per_s_per_device, _devices(launch)
        if rate and gpus and all(gpu.watts for gpu in gpus):
            rates.append(rate)
            watts.append(fmean(gpu.watts or 0 for gpu in gpus))
            samples += min(gpu.samples for gpu in gpus)
    return sum(rates) / sum(watts) if samples >= _FEWEST_SAMPLES else None


def _devices(launch: Launch) -> list[GpuTelemetry]:
    """List the GPUs that a launch's throughput per device is of, or none if that is not clear."""
    gpus, working = list(launch.telemetry), list(filter(_worked, launch.telemetry))
    if {evidence.host for evidence in launch.evidence} - {gpu.host for gpu in working}:
        return []
    # A program that leaves some of its devices idle may or may not divide by them.
    devices = max((evidence.global_devices or 0 for evidence in launch.evidence), default=0) or len(gpus)
    return working if len(working) == devices else []


def _slowdowns(launches: Sequence[Launch]) -> Iterator[str]:
    """Note the GPUs that heat or their hardware slowed in any launch. The power cap is normal under load."""
    for cause, sentence in _SLOWDOWNS.items():
        if gpus := _by_gpu(launches, _slowed_by(cause)):
            records = [record for own in gpus.values() for record in own]
            shares = [getattr(record, cause) for record in records]
            hottest = _hottest(records)
            heat = f", at up to {hottest:.0f} C" if hottest else ""
            yield sentence.format(gpus=_named(gpus), share=_percentages(shares), heat=heat)


def _slowed_by(cause: str) -> Callable[[GpuTelemetry], bool]:
    def is_slowed(gpu: GpuTelemetry) -> bool:
        share: float = getattr(gpu, cause) or 0
        return _worked(gpu) and share >= _SLOWED_SHARE and round(share * gpu.samples) >= _SLOWED_SAMPLES

    return is_slowed


def _under_peers(arms: Iterable[Sequence[Launch]]) -> Iterator[str]:
    """Note the GPUs whose clock was clearly under that of the others that did the same work."""
    gaps: dict[tuple[str, int], float] = {}
    for launches in arms:
        if clocks := _clocks(launches):
            typical = median_high(clocks.values())
            for gpu, clock in clocks.items():
                if _is_under(clock, typical, by=_UNDER_PEERS):
                    gaps[gpu] = max(gaps.get(gpu, 0), 1 - clock.mhz / typical.mhz)
    if gaps:
        yield (
            f"The clock of {_named(gaps)} was {_percentages(gaps.values())} under the other GPUs'. "
            "In synchronous training the slowest GPU sets the pace."
        )


def _between_arms(arms: Mapping[Arm, Sequence[Launch]]) -> Iterator[str]:
    """Note the GPUs whose clock was clearly lower in one arm's steady steps than in the other's."""
    clocks = {arm: _clocks(_steady(launches)) for arm, launches in arms.items()}
    for arm, other in (ARMS, ARMS[::-1]):
        gaps = {
            gpu: 1 - clock.mhz / clocks[other][gpu].mhz
            for gpu, clock in clocks[arm].items()
            if gpu in clocks[other] and _is_under(clock, clocks[other][gpu], by=_BETWEEN_ARMS)
        }
        if gaps:
            yield (
                f"The clock of {_named(gaps)} was {_percentages(gaps.values())} lower in the {arm} than in the "
                f"{other}. Either the {arm}'s work takes more power, or the GPUs changed between the arms."
            )


def _clocks(launches: Sequence[Launch]) -> dict[tuple[str, int], MeanClock]:
    """Return the mean clock of each GPU that was read often enough under load."""
    clocks = {}
    for gpu, records in _by_gpu(launches, _has_loaded_clock).items():
        samples = sum(record.samples for record in records)
        if samples >= _FEWEST_SAMPLES and (mhz := _mean(records, "clock_mhz")):
            squares = sum(
                each.samples * ((each.clock_spread_mhz or 0) ** 2 + ((each.clock_mhz or 0) - mhz) ** 2)
                for each in records
            )
            clocks[gpu] = MeanClock(mhz, math.sqrt(squares / (samples - 1) / samples))
    return clocks


def _is_under(clock: MeanClock, other: MeanClock, *, by: float) -> bool:
    return other.mhz - clock.mhz > max(by * other.mhz, _ERRORS * math.hypot(clock.error, other.error))


def _steady(launches: Sequence[Launch]) -> list[Launch]:
    return [launch for launch in launches if launch.telemetry and all(gpu.steady for gpu in launch.telemetry)]


def _worked(gpu: GpuTelemetry) -> bool:
    return gpu.busy is None or gpu.busy >= _WORKING


def _has_loaded_clock(gpu: GpuTelemetry) -> bool:
    return bool(gpu.clock_mhz) and (gpu.busy is None or gpu.busy >= _LOADED)


def _by_gpu(launches: Sequence[Launch], wanted: Callable[[GpuTelemetry], bool]) -> ByGpu:
    gpus = defaultdict(list)
    for launch in launches:
        for record in filter(wanted, launch.telemetry):
            gpus[record.host, record.index].append(record)
    return gpus


def _mean(records: Sequence[GpuTelemetry], figure: str) -> float | None:
    """Average a figure over all samples of the records that have it."""
    known = [record for record in records if record.samples and getattr(record, figure) is not None]
    return fmean([getattr(each, figure) for each in known], [each.samples for each in known]) if known else None


def _hottest(records: Sequence[GpuTelemetry]) -> float | None:
    return max((record.peak_celsius for record in records if record.peak_celsius), default=None)


def _named(gpus: Iterable[tuple[str, int]]) -> str:
    """Name GPUs by host, such as `GPU 3 on a, GPUs 0-7 on b`."""
    hosts = defaultdict(list)
    for host, index in gpus:
        hosts[host].append(index)
    names = [f"{'GPUs' if len(own) > 1 else 'GPU'} {ranges(own)} on {host}" for host, own in hosts.items()]
    return first_few(names)


def _percentages(shares: Iterable[float]) -> str:
    ordered = sorted(round(100 * share) for share in shares)
    return f"{ordered[0]}%" if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}%"

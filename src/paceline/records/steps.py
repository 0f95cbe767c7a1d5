"""What a workload reports as it runs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import harmonic_mean, median, median_high, median_low

from paceline.records.base import Loss, Record


@dataclass(frozen=True, slots=True)
class Step:
    """One training step. None means that the log does not say."""

    step: int
    seconds: float | None = None
    tokens_per_s_per_device: float | None = None
    tflops_per_device: float | None = None
    loss: Loss = None
    # The step's work over all devices, in the log's own unit: tokens or sequences.
    batch: float | None = None
    # On held-out data.
    eval_loss: Loss = None
    # When it was logged, in seconds after the first step: by the line's timestamp, or by Paceline's clock.
    # Two reports of a step are equal whenever they were logged.
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Size:
    """One out-of-place row of a collective test. A size appears once per cycle of the test."""

    bytes: int
    bus_gb_per_s: float
    seconds: float
    wrong: int = 0
    # Such as all_reduce, float and sum. Each is empty if the log does not say. Of several operations
    # without a name, each is called after its place: "table 2".
    operation: str = ""
    dtype: str = ""
    reduction: str = ""
    # How many GPUs took part.
    ranks: int | None = None


def by_series(sizes: Sequence[Size]) -> dict[str, list[Size]]:
    """Group rows by operation, type and reduction, in the order of their bytes.

    A group's name has only what tells it from the others, so a lone group has none.
    """
    groups = defaultdict(list)
    for size in sizes:
        groups[size.operation or "table 1", size.dtype, size.reduction].append(size)
    varies = [len(set(column) - {""}) > 1 for column in zip(*groups, strict=True)]
    series: dict[str, list[Size]] = defaultdict(list)
    for key, rows in groups.items():
        series[" ".join(word for word, shown in zip(key, varies, strict=True) if word and shown)] += rows
    return {name: sorted(rows, key=lambda row: row.bytes) for name, rows in series.items()}


def by_measure(sizes: Sequence[Size]) -> dict[str, list[Size]]:
    """Group the cycles of each series and size, under names such as "all_gather half 1024 bytes" or "1024 bytes"."""
    cycles = defaultdict(list)
    for series, rows in by_series(sizes).items():
        for row in rows:
            cycles[f"{series} {row.bytes} bytes".lstrip()].append(row)
    return dict(cycles)


def split_measure(name: str) -> tuple[str, int]:
    """Return the series and the bytes in a name that `by_measure` gave."""
    *series, size, _ = name.split()
    return " ".join(series), int(size)


def median_sizes(sizes: Sequence[Size]) -> tuple[Size, ...]:
    """Reduce a collective test's cycles to one median for each series and size."""
    return tuple(
        replace(
            cycles[0],
            bus_gb_per_s=_median_rate([row.bus_gb_per_s for row in cycles]),
            seconds=median(row.seconds for row in cycles),
            wrong=sum(row.wrong for row in cycles),
        )
        for cycles in by_measure(sizes).values()
    )


def _median_rate(rates: Sequence[float]) -> float:
    """Return the rate that goes with the median time, which for an even number is the mean of two."""
    low, high = median_low(rates), median_high(rates)
    return harmonic_mean([low, high]) if 0 < low < high else median(rates)


@dataclass(frozen=True, slots=True)
class Dropped:
    """A step that is not scored."""

    step: int
    reason: str


class Summary(Record, frozen=True):
    """Medians over the steady steps, and the sustained figures: work over elapsed time, pauses included."""

    step_seconds: float | None = None
    tokens_per_s_per_device: float | None = None
    tflops_per_device: float | None = None
    steady_steps: int = 0
    sustained_step_seconds: float | None = None
    sustained_tokens_per_s_per_device: float | None = None


class Rounding(Record, frozen=True):
    """The most by which printing can have shifted a log's figures, as a share of each. None if it lacks one."""

    seconds: float | None = None
    tokens_per_s_per_device: float | None = None

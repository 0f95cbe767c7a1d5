"""Figures as text, the same in every report."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from paceline.records.counts import count as count
from paceline.records.result import GateResult, RunResult, SuiteResult
from paceline.spec.units import format_duration

MISSING = "-"


def number(value: float | None) -> str:
    """Write a number with four significant digits, or whole and grouped from 1,000 on."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{number(value * 1000)} ms" if value < 1 else f"{number(value)} s"


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3f}"


def interval(bounds: tuple[float, float] | None) -> str:
    return f"{bounds[0]:.3f} to {bounds[1]:.3f}" if bounds else MISSING


def first_few(items: Sequence[str], limit: int = 8) -> str:
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as ranges, such as `0-3, 7`."""
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda item: item[1] - item[0])
    spans = ([value for _, value in run] for _, run in runs)
    return first_few([f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans], limit=12)


def setting(value: str | None) -> str:
    """Write a setting's value so that unset and empty can be told apart."""
    if value is None:
        return "(unset)"
    return value or "(empty)"


def headline(result: GateResult | SuiteResult | RunResult) -> str:
    """The line that opens a result's every report."""
    if isinstance(result, GateResult | SuiteResult):
        return result.headline or result.verdict.capitalize()
    if not result.ok:
        return "Failed: the run cannot be trusted"
    if result.tokens_per_s_per_device is not None:
        return f"Finished: {number(result.tokens_per_s_per_device)} tokens/s per device"
    if result.sizes:
        return f"Finished: up to {number(max(size.bus_gb_per_s for size in result.sizes))} GB/s"
    return "Finished" if result.step_seconds is None else f"Finished: {seconds(result.step_seconds)} a step"


def key_figures(result: GateResult | RunResult) -> list[tuple[str, str]]:
    """Labelled figures, without those that are unknown."""
    figures = _gate_figures(result) if isinstance(result, GateResult) else _run_figures(result)
    return [(label, text) for label, text in figures.items() if text]


def _gate_figures(result: GateResult) -> dict[str, str | None]:
    if result.ratio is None:
        return {}
    only = result.measures[0] if len(result.measures) == 1 else None
    order = ", taking turns" if result.took_turns else ""
    took = f", in {format_duration(result.seconds)}" if result.seconds else ""
    return {
        "Ratio": f"{result.ratio:.3f} (candidate's throughput over baseline's)",
        "Interval": interval(result.interval) if result.interval else "none yet",
        "Tolerance": f"{percent(result.tolerance)} (a pass needs the interval above {1 - result.tolerance:.3f})",
        "Baseline": f"{number(only.baseline)} {only.unit} (median)" if only and only.baseline else None,
        "Candidate": f"{number(only.candidate)} {only.unit} (median)" if only and only.candidate else None,
        "Launches": f"{count(result.pairs, 'pair')}{order}{took}" if result.pairs else None,
        "To settle it": f"about {format_duration(result.more_seconds)} more" if result.more_seconds else None,
    }


def _run_figures(result: RunResult) -> dict[str, str | None]:
    rate, first, last = result.tokens_per_s_per_device, result.first_loss, result.last_loss
    before = result.first_eval_loss
    return {
        "Throughput": None if rate is None else f"{number(rate)} tokens/s/device",
        "Step time": None if result.step_seconds is None else seconds(result.step_seconds),
        "MFU": None if result.mfu is None else percent(result.mfu),
        "Loss": None if first is None else f"from {number(first)} to {number(last)}",
        "Held-out loss": None if before is None else f"from {number(before)} to {number(result.last_eval_loss)}",
    }

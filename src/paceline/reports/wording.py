"""Figures as text, the same in every report."""

from paceline.records import phrases
from paceline.records.counts import count as count
from paceline.records.phrases import first_few as first_few
from paceline.records.result import GateResult, Measure, Result, RunResult, SuiteRunResult

MISSING = "-"


def number(value: float | None) -> str:
    """Write a number with four significant digits, or whole and grouped from 1,000 on."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def seconds(value: float | None) -> str:
    if value is None:
        return MISSING
    if 0 < value < 1e-3:
        return f"{number(value * 1e6)} us"
    return f"{number(value * 1000)} ms" if value < 1 else f"{number(value)} s"


def rough_seconds(value: float) -> str:
    """Write a time that one launch measured, with three significant digits."""
    return seconds(float(f"{value:.3g}"))


def memory(value: float) -> str:
    return phrases.cost_figure("memory", value)


def place(file: str | None, line: int | None) -> str:
    """Write a place in the user's code, such as `train.py:41`, or nothing if the file is unknown."""
    return f"{file}:{line}" if file and line else file or ""


def percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"


def ratio(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.3f}" if value >= 0.1 else f"{value:.3g}"


def change(value: float | None) -> str:
    return MISSING if value is None else phrases.change(value)


def interval(bounds: tuple[float, float] | None) -> str:
    return f"{ratio(bounds[0])} to {ratio(bounds[1])}" if bounds else MISSING


def interval_in_words(low: float, high: float) -> str:
    """Word an interval of ratios so that it can stand alone, such as `6 to 10% slower`."""
    span = phrases.span(low, high)
    if span.endswith(("slower", "faster", "fast")):
        return span
    if high < 1:
        return f"{span} slower"
    return f"{span} faster" if span.endswith("%") else f"{span} as fast"


def sureness(result: GateResult) -> str:
    """Say how sure a result's intervals are, to follow one. Release 0.1 did not store that."""
    if result.confidence is None:
        return "at an unrecorded confidence"
    return f"at {phrases.confidence(result.confidence)}"


def pauses_matter(measure: Measure) -> bool:
    """Whether pauses move a ratio by half a percent or more, so that it is worth showing without them too."""
    return bool(measure.typical_ratio and abs(measure.ratio / measure.typical_ratio - 1) >= 0.005)


def setting(value: str | None) -> str:
    """Write a setting's value so that unset and empty can be told apart."""
    if value is None:
        return "(unset)"
    return value or "(empty)"


def headline(result: Result) -> str:
    """The line that opens a result's every report."""
    if isinstance(result, RunResult):
        return _run_headline(result)
    if isinstance(result, SuiteRunResult):
        return result.headline
    if isinstance(result, GateResult) and result.ratio and result.ratio <= 0.5 and result.headline:
        # Release 0.1 stored a slowdown of 200 times as "99.5% slower".
        return result.headline.replace(f" {1 - result.ratio:.1%} slower", f" {phrases.change(result.ratio)}")
    return result.headline or result.verdict.capitalize()


def _run_headline(result: RunResult) -> str:
    if result.tests and result.tests.failing:
        return f"Failed: {count(len(result.tests.failing), 'test')} failed"
    if not result.ok:
        return "Failed: the run cannot be trusted"
    if result.tests:
        return f"Finished: {count(result.tests.passed, 'test')} passed"
    if rate := result.sustained_tokens_per_s_per_device or result.tokens_per_s_per_device:
        return f"Finished: {number(rate)} tokens/s per device"
    if result.sizes:
        return f"Finished: up to {number(max(size.bus_gb_per_s for size in result.sizes))} GB/s"
    step = result.sustained_step_seconds or result.step_seconds
    if step is not None:
        return f"Finished: {seconds(step)} a step"
    return f"Finished in {seconds(result.wall_seconds)}" if result.wall_seconds else "Finished"

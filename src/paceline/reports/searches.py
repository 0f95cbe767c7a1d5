"""What a bisection or a tuning found, for a terminal."""

from collections.abc import Mapping

from rich.console import RenderableType

from paceline.records import phrases
from paceline.records.costs import CostChange
from paceline.records.search import Attempt, BisectResult, TuneResult
from paceline.reports.findings import lead_with
from paceline.reports.tables import Table
from paceline.reports.terminal import tables_summary
from paceline.reports.wording import MISSING, count, first_few
from paceline.spec.values import as_text


def describe_settings(settings: Mapping[str, object]) -> str:
    """Write a trial's settings as `key=value` pairs."""
    return ", ".join(f"{key}={as_text(value)}" for key, value in settings.items()) or "no change"


def cost_span(cost: CostChange) -> str:
    """Write both arms' figures, such as `from 1 s to 3.1 s`."""
    return f"from {phrases.cost_figure(cost.name, cost.baseline)} to {phrases.cost_figure(cost.name, cost.candidate)}"


def describe_cost(cost: CostChange) -> str:
    """Write a cost as part of a sentence, such as `compile time went from 1 s to 3.1 s`."""
    return f"{phrases.COST_LABELS[cost.name].lower()} went {cost_span(cost)}"


def bisect_summary(result: BisectResult) -> RenderableType:
    """Summarise a bisection: its findings, each comparison, and the points and settings that it came to."""
    column = phrases.COST_LABELS[result.cost.name] if result.cost else "Throughput"
    rows = [(each.candidate[:60], each.baseline[:60], each.answer, _measured(each, result)) for each in result.attempts]
    lines = []
    if result.first_bad:
        lines += [f"Last good: {result.last_good}", f"First bad: {result.first_bad}"]
    if result.culprits:
        lines.append(f"Caused by: {' and '.join(result.culprits)}")
    if result.skipped:
        lines.append(f"Skipped: {first_few(result.skipped)}")
    table = Table(("Tried", "Beside", "Answer", column), rows, (column,))
    lead = lead_with(result.findings, result.explanation)
    return tables_summary(result.headline, [table], [*lines, *result.notes, f"Runs: {result.run}"], lead)


def _measured(attempt: Attempt, result: BisectResult) -> str:
    """What a comparison found of the figure that was searched by."""
    if result.cost:
        return next((cost_span(cost) for cost in attempt.costs if cost.name == result.cost.name), MISSING)
    return phrases.change(attempt.ratio) if attempt.ratio else MISSING


def tune_summary(result: TuneResult) -> RenderableType:
    """Summarise a tuning: what its gain comes from, its best trials, and how to use the settings that won."""
    best = sorted(result.trials, key=lambda trial: -(trial.ratio or 0))[:8]
    rows = [
        (phrases.change(each.ratio) if each.ratio else "rejected", describe_settings(each.settings)) for each in best
    ]
    lines = []
    if result.profile:
        lines = [f"Settings: {describe_settings(result.settings)}", f"To use them, write tuning: {result.profile}"]
    table = Table(("One pair", f"The best of {count(len(result.trials), 'trial')}"), rows, ("One pair",))
    headline = f"{result.headline}. Without the new settings:" if result.findings else result.headline
    lead = lead_with(result.findings, result.explanation)
    return tables_summary(headline, [table], [*lines, *result.notes, f"Runs: {result.run}"], lead)

"""What a bisection or a tuning found, for a terminal."""

from collections.abc import Mapping

from rich.console import RenderableType

from paceline.records.search import BisectResult, TuneResult
from paceline.reports.tables import Table
from paceline.reports.terminal import tables_summary
from paceline.reports.wording import count, first_few, ratio
from paceline.spec.values import as_text


def describe_settings(settings: Mapping[str, object]) -> str:
    """Write a trial's settings as `key=value` pairs."""
    return ", ".join(f"{key}={as_text(value)}" for key, value in settings.items()) or "no change"


def bisect_summary(result: BisectResult) -> RenderableType:
    rows = [(each.candidate[:60], each.baseline[:60], each.answer, ratio(each.ratio)) for each in result.attempts]
    lines = []
    if result.first_bad:
        lines += [f"Last good: {result.last_good}", f"First bad: {result.first_bad}"]
    if result.culprits:
        lines.append(f"Caused by: {' and '.join(result.culprits)}")
    if result.skipped:
        lines.append(f"Skipped: {first_few(result.skipped)}")
    table = Table(("Tried", "Beside", "Answer", "Ratio"), rows, ("Ratio",))
    return tables_summary(result.headline, [table], [*lines, *result.notes, f"Runs: {result.run}"])


def tune_summary(result: TuneResult) -> RenderableType:
    """Summarise a tuning: its best trials, and how to use the settings that won."""
    best = sorted(result.trials, key=lambda trial: -(trial.ratio or 0))[:8]
    rows = [(ratio(trial.ratio), describe_settings(trial.settings)) for trial in best]
    lines = []
    if result.profile:
        lines = [f"Settings: {describe_settings(result.settings)}", f"To use them, write tuning: {result.profile}"]
    table = Table(("One pair", f"The best of {count(len(result.trials), 'trial')}"), rows, ("One pair",))
    return tables_summary(result.headline, [table], [*lines, *result.notes, f"Runs: {result.run}"])

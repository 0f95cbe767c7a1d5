"""The status site: static files, with relative links and no scripts."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.dates import ConciseDateFormatter

from paceline.history.trends import find_trends, split_series
from paceline.records.errors import InputError
from paceline.records.history import CostTrend, Entry, Trend, TrendPoint
from paceline.records.phrases import COST_LABELS
from paceline.reports import trends, wording
from paceline.reports.html import TEMPLATES, without_source
from paceline.reports.page.figure import Chart, render
from paceline.store.files import write_atomically
from paceline.store.folder import RunFolder

# A series' page lists so many runs, and the site holds their reports.
LISTED_RUNS = 200
_SITE_MARK = ".paceline-site"
_COLOURS = {"pass": "#1a7f37", "ok": "#1a7f37", "regression": "#c62828", "inconclusive": "#9a6700"}


class SeriesPage(NamedTuple):
    # Oldest first.
    entries: Sequence[Entry]
    trends: Sequence[Trend]

    @property
    def name(self) -> str:
        """The stem of its files, which stays the same from build to build."""
        main_trend = self.trends[0]
        key = f"{main_trend.workload} {main_trend.stack} {main_trend.platform}"
        tag = hashlib.sha256(f"{key} {main_trend.unit}".encode()).hexdigest()[:6]
        return f"{re.sub(r'[^a-z0-9]+', '-', key.lower()).strip('-')[:80]}-{tag}"


def write_site(entries: Sequence[Entry], out: Path, *, source: bool = False) -> Path:
    """Write the site into `out`, and return the path of its index. Its reports show source only with `source`."""
    if out.exists() and not (out / _SITE_MARK).exists() and (out.is_file() or (out / "index.html").exists()):
        raise InputError(f"{out} holds another site, or is a file. Give a new folder.")
    series = [SeriesPage(each, find_trends(each)) for each in split_series(entries)]
    for name in ("reports", "series", "badges"):
        (out / name).mkdir(parents=True, exist_ok=True)
    (out / _SITE_MARK).touch()
    listed = [entry for each in series for entry in each.entries[-LISTED_RUNS:]]
    reports = _copy_reports(listed, out / "reports", source=source)
    for name, text in _site_files(series, reports):
        write_atomically(out / name, text)
    return out.absolute() / "index.html"


def _copy_reports(entries: Sequence[Entry], folder: Path, *, source: bool) -> set[str]:
    """Copy the entries' reports into a folder, and return the ids of all whose report it then has."""
    # An earlier build may have the report of a run that has since been deleted, and may have kept its source.
    originals = {copy: copy for copy in folder.glob("*.html")}
    for entry in entries:
        if entry.run and (report := RunFolder(entry.run).report).is_file():
            originals[folder / f"{entry.id}.html"] = report
    for copy, original in originals.items():
        page = original.read_text(encoding="utf-8", errors="replace")
        shown = page if source else without_source(page)
        if original != copy or shown != page:
            write_atomically(copy, shown)
    return {copy.stem for copy in originals}


def _site_files(series: Sequence[SeriesPage], reports: set[str]) -> Iterator[tuple[str, str]]:
    """Yield each file's path and text. `reports` has the entries whose page is at reports/ID.html."""
    page, badge, index = map(TEMPLATES.get_template, ("series.html", "badge.svg", "site.html"))
    shared = {"wording": wording, "trend_wording": trends, "cost_labels": COST_LABELS, "reports": reports}
    cells: dict[str, dict[tuple[str, str], list[SeriesPage]]] = {}
    for each in series:
        main_trend, last = each.trends[0], each.entries[-1]
        cells.setdefault(main_trend.workload, {}).setdefault((main_trend.stack, main_trend.platform), []).append(each)
        charts = [(trend, _chart(trend)) for trend in each.trends]
        costs = [(cost, _cost_chart(cost)) for cost in main_trend.costs]
        runs = each.entries[::-1][:LISTED_RUNS]
        text = page.render(main_trend=main_trend, charts=charts, costs=costs, runs=runs, name=each.name, **shared)
        yield f"series/{each.name}.html", text
        status = f"{last.verdict} {last.ratio - 1:+.1%}" if last.ratio else last.verdict
        colour = _COLOURS.get(last.verdict, "#7a3e9d")
        yield f"badges/{each.name}.svg", badge.render(label=main_trend.workload[:40], status=status, colour=colour)
    stacks = sorted({stack for row in cells.values() for stack in row})
    latest = max(each.entries[-1].time for each in series)
    yield "index.html", index.render(cells=cells, stacks=stacks, latest=latest, **shared)


def _chart(trend: Trend) -> Chart | None:
    if len(trend.points) < 2:
        return None
    marks = {change.entry: "slower" if change.ratio < 1 else "faster" for change in trend.changes}
    svg = _plot(trend.points, marks, "relative throughput", with_fit=bool(trend.noise))
    return Chart(svg, f"{trends.describe_method(trend)} {trends.describe_sensitivity(trend)}".strip())


def _cost_chart(cost: CostTrend) -> Chart | None:
    """Draw a cost that changed. The others are only in the table of runs, as a chart takes long to draw."""
    if not cost.changes:
        return None
    marks = {change.entry: "grew" if change.after > change.before else "fell" for change in cost.changes}
    label, scale = ("MB", 1e-6) if cost.unit == "bytes" else (cost.unit, 1)
    return Chart(_plot(cost.points, marks, f"{COST_LABELS[cost.name].lower()} ({label})", scale=scale), "")


def _plot(
    points: Sequence[TrendPoint], marks: Mapping[str, str], label: str, *, with_fit: bool = True, scale: float = 1
) -> str:
    """Draw runs and their fit as SVG, with a line at each entry in `marks`."""
    dated = (points[-1].time - points[0].time).total_seconds() > 60
    x = {point.entry: point.time if dated else run for run, point in enumerate(points, 1)}

    def draw(axes: Any) -> None:
        shown = points[-2000:]
        along = [x[point.entry] for point in shown]
        axes.plot(along, [scale * point.level for point in shown], "o", color="#2166ac", markersize=3, label="run")
        if with_fit:
            fitted = [scale * point.fitted for point in shown]
            axes.step(along, fitted, where="post", color="#1f2328", linewidth=1, label="fit")
        for point in shown:
            if mark := marks.get(point.entry):
                colour = _COLOURS["regression" if mark in ("slower", "grew") else "pass"]
                axes.axvline(x[point.entry], color=colour, linestyle=":", label=mark)
        if dated:
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
        axes.set(ylabel=label, xlabel=None if dated else "run")
        axes.grid(axis="y", color="#e8ebee")

    return render(draw, width=9.6, height=2.8)

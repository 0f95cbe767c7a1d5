"""One offline page about a whole matrix, which links to each point's own."""

from collections.abc import Sequence
from urllib.parse import quote

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, PercentFormatter

from paceline.records.phrases import axis_value, point_name
from paceline.records.result import AnySuiteResult, GateResult, RunResult, Scaling, SuiteResult, Verdict
from paceline.reports import wording
from paceline.reports.findings import lead_of
from paceline.reports.html import TEMPLATES
from paceline.reports.matrix.tables import in_ranked_order, name_of, points_table, scaling_table
from paceline.reports.page.charts import ARM_COLOURS, GREY, VERDICT_COLOURS
from paceline.reports.page.figure import Chart, render
from paceline.reports.text import one_line, outcome

_MOST_RANKED, _MOST_SWEEPS, _LABEL_LENGTH = 40, 12, 44


def render_matrix(suite: AnySuiteResult) -> str:
    """Render the page of a matrix, or of a suite that was run alone."""
    in_rows: Sequence[GateResult | RunResult] = suite.results
    if isinstance(suite, SuiteResult):
        in_rows = [result for _, result in in_ranked_order(suite)]
    troubled = [result for result in in_rows if outcome(result) != Verdict.PASS]
    return TEMPLATES.get_template("matrix.html").render(
        suite=suite,
        tone=outcome(suite),
        table=points_table(suite),
        rows=[(outcome(result), _link(result)) for result in in_rows],
        ranking=_ranking_chart(suite) if isinstance(suite, SuiteResult) else None,
        sweeps=[
            (scaling_table(each), _scaling_chart(each) if index < _MOST_SWEEPS else None)
            for index, each in enumerate(suite.scaling)
        ],
        troubled=[(name_of(each), outcome(each), wording.headline(each), _why(each), _link(each)) for each in troubled],
    )


def _link(result: GateResult | RunResult) -> str | None:
    return quote("/".join(result.report.parts[-3:])) if result.report else None


def _why(result: GateResult | RunResult) -> list[str]:
    # Logs and source stay in the point's own page, from which the status site can remove them.
    return [*map(str, lead_of(result).top[:1]), *map(one_line, result.reasons[:2])]


def _label(result: GateResult) -> str:
    label = one_line(", ".join(map(axis_value, (result.point or {}).values())))
    return label if len(label) <= _LABEL_LENGTH else f"...{label[3 - _LABEL_LENGTH :]}"


def _ranking_chart(suite: SuiteResult) -> Chart | None:
    ranked = [result for standing, result in in_ranked_order(suite) if standing.rank]
    if not (shown := ranked[:_MOST_RANKED]):
        return None
    tolerance = max(result.tolerance for result in shown)

    def draw(axes: Axes) -> None:
        for row, result in enumerate(shown):
            colour = VERDICT_COLOURS[result.verdict]
            if result.interval:
                axes.plot(result.interval, [row, row], color=colour, linewidth=3, solid_capstyle="butt")
            axes.plot(result.ratio or 1, row, "o", color=colour, markersize=7, markeredgecolor="white")
        axes.axvline(1, color=GREY, linewidth=1, label="the baseline")
        # An interval of three noisy pairs would leave no room for the others.
        ratios = [1, *(result.ratio or 1 for result in shown)]
        margin = max(3 * tolerance, (max(ratios) - min(ratios)) / 3)
        left, right = max(0, min(ratios) - margin), max(ratios) + margin
        axes.axvspan(left, 1 - tolerance, color="#fbe0de", zorder=0, label=f"over {wording.percent(tolerance)} slower")
        axes.set(xlim=(left, right), ylim=(len(shown) - 0.4, -0.6), xlabel="throughput ratio")
        axes.set_yticks(range(len(shown)), [_label(result) for result in shown])
        axes.set_ylabel(one_line(", ".join(shown[0].point or ()))[:_LABEL_LENGTH], rotation=0, ha="right", color=GREY)
        axes.yaxis.set_label_coords(-0.01, 1.02)
        axes.tick_params(left=False)

    caption = "The dot is each candidate's ratio and the bar its interval, which may run past the edge."
    if len(ranked) > len(shown):
        caption += f" These are the table's first {len(shown)}."
    return Chart(render(draw, width=9, height=1.3 + 0.24 * len(shown)), caption)


def _scaling_chart(scaling: Scaling) -> Chart:
    def draw(axes: Axes) -> None:
        axes.axhline(1, color=GREY, linewidth=1, linestyle=":", label="perfect")
        for arm, efficiency in scaling.efficiency.items():
            axes.plot(scaling.nodes, efficiency, "o-", color=ARM_COLOURS[arm], label=arm, markersize=4)
        axes.set(xscale="log", xlabel="nodes", ylabel="scaling efficiency")
        axes.set_ylim(0, 1.1 * max(max(each) for each in scaling.efficiency.values()))
        axes.set_xticks(scaling.nodes, map(str, scaling.nodes))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return Chart(render(draw), point_name(scaling.point))

"""Start-up, compilation and memory as text, the same in every report."""

from collections.abc import Mapping, Sequence

from paceline.records.costs import CostChange, CostName
from paceline.records.launch import Launch
from paceline.records.phrases import COST_LABELS, cost_figure, size
from paceline.reports import wording
from paceline.reports.tables import Table


def flagged_costs(costs: Sequence[CostChange]) -> list[tuple[str, str]]:
    """Label and describe each cost that grew, or that is not known to be within its limit."""
    return [
        (COST_LABELS[cost.name], f"{_both(cost)} ({_growth(cost)}): {_remark(cost)}")
        for cost in costs
        if _is_flagged(cost)
    ]


def other_costs(costs: Sequence[CostChange]) -> str:
    """Write the costs that are not flagged in one line."""
    return ", ".join(f"{COST_LABELS[cost.name].lower()} {_both(cost)}" for cost in costs if not _is_flagged(cost))


def costs_of_one_arm(costs: Mapping[CostName, float]) -> str:
    named = ((label, name) for name, label in COST_LABELS.items() if name in costs)
    return ", ".join(f"{label.lower()} {cost_figure(name, costs[name])}" for label, name in named)


def costs_table(costs: Sequence[CostChange]) -> Table:
    rows = [
        (
            COST_LABELS[cost.name],
            cost_figure(cost.name, cost.baseline),
            cost_figure(cost.name, cost.candidate),
            _growth(cost),
            _remark(cost),
        )
        for cost in costs
    ]
    columns = ("Cost", "Baseline", "Candidate", "Change", "Judged")
    return Table(columns, rows, numeric=columns[1:4], caption="Medians over the launches, each on its worst rank.")


def launch_costs_table(launches: Sequence[Launch]) -> Table:
    """Tabulate each launch's costs, and say which launches found their programs in a compile cache."""
    measured = [launch for launch in launches if launch.costs]
    names = [name for name in COST_LABELS if any(name in launch.costs for launch in measured)]
    rows = [
        (
            f"{launch.name} (warm cache)" if launch.warm_cache else launch.name,
            *(cost_figure(name, launch.costs[name]) if name in launch.costs else wording.MISSING for name in names),
        )
        for launch in measured
    ]
    labels = tuple(COST_LABELS[name] for name in names)
    return Table(("Launch", *labels), rows, numeric=labels)


def _is_flagged(cost: CostChange) -> bool:
    return cost.grew or bool(cost.over_limit) or (cost.limit is not None and cost.over_limit is None)


def _both(cost: CostChange) -> str:
    before, after = cost_figure(cost.name, cost.baseline), cost_figure(cost.name, cost.candidate)
    return before if before == after else f"{before} to {after}"


def _growth(cost: CostChange) -> str:
    """Word a change of cost: `12% more`, `3.1 times as much` or, of a count, `4 more`."""
    difference = cost.candidate - cost.baseline
    direction = "more" if difference > 0 else "less"
    if abs(difference) <= 0.0005 * cost.baseline:
        return "the same"
    if cost.unit == "count":
        return f"{abs(difference):g} {'more' if difference > 0 else 'fewer'}"
    if not cost.baseline:
        return f"{cost_figure(cost.name, difference)} more"
    if cost.candidate >= 2 * cost.baseline:
        return f"{size(cost.candidate / cost.baseline)} times as much"
    return f"{size(100 * abs(difference) / cost.baseline)}% {direction}"


def _remark(cost: CostChange) -> str:
    growth = "grew" if cost.grew else "no clear growth"
    limit = "its limit" if cost.limit is None else f"its limit of {100 * cost.limit:g}%"
    if cost.over_limit:
        return f"over {limit}"
    if cost.limit is None:
        return growth
    return f"{growth}, may be over {limit}" if cost.over_limit is None else f"{growth}, within {limit}"

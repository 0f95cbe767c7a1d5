"""`paceline nodes`"""

from json import dumps
from typing import TYPE_CHECKING

import typer

from paceline.cli.options import DryRun, Json, Out, Set, SpecPath

if TYPE_CHECKING:
    from pathlib import Path

    from paceline.spec.model import Spec

# A slow node is no regression: like any other trouble with the nodes, it would make a gate invalid.
_EXIT_CODES = {"healthy": 0, "measured": 0, "slow": 3, "failed": 3, "inconclusive": 4}


def nodes(spec: SpecPath = None, out: Out = None, set: Set = None, dry_run: DryRun = False, json: Json = False) -> None:
    """Measure each device and the links between nodes, and name what is slow."""
    from paceline.cli.output import show_nodes, show_progress
    from paceline.experiments.nodes import checked_probe_spec, measure_nodes
    from paceline.spec.load import load_spec

    loaded = load_spec(spec, set or (), default_workload={"name": "nodes"})
    if dry_run:
        _show_plan(checked_probe_spec(loaded, out), out, json=json)
        return
    with show_progress() as progress:
        result = measure_nodes(loaded, out=out, progress=progress)
    show_nodes(result, json=json)
    raise typer.Exit(_EXIT_CODES[result.outcome])


def _show_plan(spec: "Spec", out: "Path | None", *, json: bool) -> None:
    from paceline.cli.output import show_progress
    from paceline.launch.commands import request_lines
    from paceline.launch.dry_run import preview
    from paceline.reports.nodes.summary import plan_lines
    from paceline.stats.pairings import doubling_rounds

    with show_progress() as progress:
        plan = preview(spec, "run", progress.say, gpu=None, out=out, ranks=[0])
    rounds, arm = doubling_rounds(spec.cluster.nodes), plan.arms["baseline"]
    if json:
        stack = arm.stack.model_dump(mode="json")
        print(dumps({"spec": plan.spec, "request": plan.request, "stack": stack, "swaps": arm.swaps, "rounds": rounds}))
    else:
        request = request_lines(plan.request) if plan.request else []
        print(*plan_lines(spec.cluster, request, arm.stack, arm.swaps, rounds), sep="\n")

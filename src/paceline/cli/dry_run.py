"""What --dry-run prints."""

import shlex
from collections.abc import Iterator
from json import dumps
from pathlib import Path

from paceline.cli.output import show, show_progress
from paceline.clusters.timetable import timetable_of
from paceline.experiments.validate import validate_spec
from paceline.launch.dry_run import ArmPreview, Preview, preview
from paceline.records.run import RunKind
from paceline.spec.load import LoadedSpec
from paceline.spec.units import format_duration
from paceline.store.folder import check_unused


def show_plan(loaded: LoadedSpec, kind: RunKind, *, out: Path | None, json: bool) -> None:
    validate_spec(loaded, kind)
    if out:
        check_unused(out)
    members = loaded.suite or (loaded,)
    with show_progress() as (say, _):
        plans = [preview(member.spec, kind, say) for member in members]
    if json:
        data = [plan.model_dump(mode="json") for plan in plans]
        print(dumps({"workloads": data} if loaded.suite else data[0], indent=2))
        return
    for member, plan in zip(members, plans, strict=True):
        show(*_plan_lines(member, kind, plan))
        print()
    show("Dry run: nothing was started.")


def _plan_lines(loaded: LoadedSpec, kind: RunKind, plan: Preview) -> list[str]:
    spec, cluster = loaded.spec, loaded.spec.cluster
    lines = [
        f"workload  {spec.workload.name} ({spec.workload.framework})",
        f"cluster   {cluster.kind}, nodes: {cluster.nodes}, processes on each: {cluster.processes}",
    ]
    if plan.sbatch:
        lines += [f"sbatch    {shlex.join(plan.sbatch)}", f"time      {timetable_of(spec).describe()}"]
    if kind == "gate":
        how = "in turns, if both arms fit in memory" if plan.turns else "alternating launches"
        lines.append(
            f"gate      tolerance {100 * spec.gate.tolerance:g}%, budget {format_duration(spec.gate.budget)}, {how}"
        )
    if spec.workload.watched and not spec.workload.function:
        end = f"after {spec.gate.steps:,} steps" if spec.gate.steps else "once it has enough steps"
        lines.append(f"watching  a first launch finds the step; a long program is ended {end}")
    lines += [f"note      {note}" for note in plan.notes]
    for arm, details in plan.arms.items():
        lines += ["", arm, *(f"  {line}" for line in _arm_lines(details))]
    return lines


def _arm_lines(arm: ArmPreview) -> Iterator[str]:
    if image := arm.stack.image:
        yield f"image    {image.reference} ({image.digest or 'no digest'}) in {image.runtime}"
    yield f"command  {shlex.join('<script>' if chr(10) in word else word for word in arm.command)}"
    for setting in arm.stack.settings:
        name = f"--{setting.name}" if setting.kind == "xla_flag" else setting.name
        yield f"setting  {f'unset {name}' if setting.value is None else f'{name}={setting.value}'}  ({setting.source})"
    yield from (f"swap     {line}" for line in arm.swaps)
    yield from (f"note     {note}" for note in arm.stack.notes)

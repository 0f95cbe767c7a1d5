"""What --dry-run prints."""

import shlex
from collections.abc import Iterator, Sequence
from json import dumps
from pathlib import Path

from paceline.cli.output import show_progress
from paceline.clusters.timetable import timetable_of
from paceline.experiments.validate import check_stacks, validate_spec
from paceline.frameworks.launching import script_file
from paceline.launch.commands import ShellTemplate, rank_lines, request_lines, wrapped
from paceline.launch.dry_run import ArmPreview, Preview, preview
from paceline.records.counts import count
from paceline.records.errors import InputError
from paceline.records.phrases import point_name, ranges
from paceline.records.run import ARMS_OF, RunKind
from paceline.reports.text import one_line
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import LoadedSpec
from paceline.spec.matrix import lease_groups, sharing_groups
from paceline.spec.units import format_duration
from paceline.store.folder import check_unused

# Of more ranks or nodes than this, only a few are listed.
_MOST_LISTED = 8


def show_plan(loaded: LoadedSpec, kind: RunKind, *, gpu: str | None, out: Path | None, json: bool) -> None:
    validate_spec(loaded, kind)
    if out:
        check_unused(out)
    if loaded.suite and loaded.spec.point:
        _show_matrix(loaded, kind, gpu=gpu, out=out, json=json)
        return
    members, plans = loaded.suite or (loaded,), []
    with show_progress() as (say, _):
        for member in members:
            cluster = member.spec.cluster
            ranks = range(cluster.ranks) if json else _listed(cluster.ranks, cluster.processes)
            plans.append(preview(member.spec, kind, say, gpu=gpu, out=out, ranks=ranks))
    if json:
        data = [plan.model_dump(mode="json") for plan in plans]
        print(dumps({"workloads": data} if loaded.suite else data[0], indent=2))
        return
    # Not through rich, which would break a command where a shell cannot go on.
    for member, plan in zip(members, plans, strict=True):
        print(*_plan_lines(member, kind, plan), "", sep="\n")
    print("Dry run: nothing was started.")


def _show_matrix(loaded: LoadedSpec, kind: RunKind, *, gpu: str | None, out: Path | None, json: bool) -> None:
    """List a matrix's points and leases, and show the plan of the first of its largest points."""
    specs = [each.spec for each in loaded.suite]
    points = [spec.point.values for spec in specs if spec.point]
    leases = lease_groups(specs)
    problems = [_stack_problem(each, kind) for each in loaded.suite]
    if all(problems):
        raise InputError(problems[0])
    sound = (each for each, problem in zip(loaded.suite, problems, strict=True) if not problem)
    shown = max(sound, key=lambda each: each.spec.cluster.nodes)
    cluster, number = shown.spec.cluster, loaded.suite.index(shown) + 1
    with show_progress() as (say, _):
        ranks = range(cluster.ranks) if json else _listed(cluster.ranks, cluster.processes)
        plan = preview(shown.spec, kind, say, gpu=gpu, out=out, ranks=ranks)
    if json:
        listed = [{"point": point, "problem": problem} for point, problem in zip(points, problems, strict=True)]
        print(dumps({"points": listed, "leases": len(leases), "example": plan.model_dump(mode="json")}, indent=2))
        return
    print(f"Point {number}, as an example:", *_plan_lines(shown, kind, plan), "", sep="\n")
    print(f"matrix    {count(len(points), 'point')} in {count(len(leases), 'lease')}, within one budget")
    for index, (point, problem) in enumerate(zip(points, problems, strict=True), 1):
        print(f"  {index:>4}  {one_line(point_name(point))}")
        if problem:
            print(f"        It would be invalid. {problem}")
    for group in sharing_groups(specs) if kind == "gate" else ():
        if len(group) > 1:
            print(f"sharing   points {ranges(index + 1 for index in group)} can share their baseline's launches")
    print("\nDry run: nothing was started.")


def _stack_problem(point: LoadedSpec, kind: RunKind) -> str | None:
    try:
        check_stacks(point, ARMS_OF[kind])
    except InputError as error:
        return str(error)
    return None


def _listed(count: int, on_a_node: int = 1) -> Sequence[int]:
    """Choose the ranks to list: all of a few, or else the first two, the second node's first, and the last."""
    return range(count) if count <= _MOST_LISTED else sorted({0, 1, on_a_node % count, count - 1})


def _plan_lines(loaded: LoadedSpec, kind: RunKind, plan: Preview) -> list[str]:
    spec, cluster = loaded.spec, loaded.spec.cluster
    lines = [
        f"workload  {spec.workload.name} ({spec.workload.framework})",
        f"cluster   {cluster.kind}, nodes: {cluster.nodes}, processes on each: {cluster.processes}",
    ]
    if plan.request:
        lines += _labelled("sbatch    " if plan.sbatch else "request   ", request_lines(plan.request))
        lines.append(f"time      {timetable_of(spec).describe()}")
    lines += _labelled("agents    ", _agent_lines(plan.agents, cluster))
    lines += [f"setup     {command}" for command in cluster.setup]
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
        lines += ["", arm, *(f"  {line}" for line in _arm_lines(details, cluster))]
    return [*lines, "", *(f"assumed   {assumption}" for assumption in plan.assumptions)]


def _agent_lines(commands: Sequence[Sequence[str]], cluster: ClusterSpec) -> list[str]:
    template, listed = ShellTemplate(), _listed(len(commands))
    words = template.words([commands[node] for node in listed])
    if cluster.nodes > _MOST_LISTED:
        hosts = [f"NODE{node}" for node in range(cluster.nodes)]
        words = [word.replace(",".join(hosts), f"{hosts[0]},...,{hosts[-1]}") for word in words]
    lines = [*_script_lines(template), *wrapped(words)]
    if len(commands) > 1:
        lines += [f"# node {node}: {template.values(index)}" for index, node in enumerate(listed)]
    return lines + _unlisted(len(commands) - len(listed))


def _arm_lines(arm: ArmPreview, cluster: ClusterSpec) -> Iterator[str]:
    if image := arm.stack.image:
        yield f"image    {image.label} ({image.digest or 'no digest'}) in {image.runtime}"
    template = ShellTemplate()
    command = rank_lines(arm.ranks, template)
    yield from _labelled("command  ", [*_script_lines(template), *command])
    if cluster.ranks > 1:
        rows = [f"{template.values(index)}  # on {each.host}" for index, each in enumerate(arm.ranks)]
        yield from _labelled("ranks    ", rows + _unlisted(cluster.ranks - len(rows)))
    for setting in arm.stack.settings:
        name = f"--{setting.name}" if setting.kind == "xla_flag" else setting.name
        yield f"setting  {f'unset {name}' if setting.value is None else f'{name}={setting.value}'}  ({setting.source})"
    yield from (f"swap     {line}" for line in arm.swaps)
    yield from (f"note     {note}" for note in arm.stack.notes)


def _script_lines(template: ShellTemplate) -> Iterator[str]:
    """Define the variables that hold programs: one of Paceline's by its file, and any other whole."""
    for text, name in template.scripts.items():
        file = script_file(text)
        yield f"{name}=$(cat {shlex.quote(str(file))})" if file else f"{name}={shlex.quote(text)}"


def _unlisted(count: int) -> list[str]:
    return [f"# and {count:,} more in the same way, which --json lists"] if count else []


def _labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [label + lines[0], *(" " * len(label) + line for line in lines[1:])]

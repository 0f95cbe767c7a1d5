"""The short measurement of the nodes that preflight can run."""

from dataclasses import replace
from pathlib import Path

from paceline.frameworks.nodes.probe import FRAMEWORK
from paceline.launch.fleet.failures import ProbeFailed
from paceline.launch.fleet.measure import SHORT_PASSES, measure_fleet
from paceline.launch.fleet.probe import NodeProbe, probe_spec
from paceline.launch.fleet.readings import Fleet
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import BadNodes
from paceline.launch.plan import ArmPlan
from paceline.records.base import Say
from paceline.records.phrases import first_few
from paceline.store.nodes import create_speed_check, save_nodes


def check_node_speeds(launcher: Launcher, say: Say) -> None:
    """Measure the nodes if the spec asks for it. Raises BadNodes if one is slow, or alone fails the probe."""
    plan = launcher.plans["baseline"]
    if not plan.spec.cluster.check_speed:
        return
    say("Checking the nodes' speed.")
    folder = create_speed_check(launcher.folder)
    probe = NodeProbe(launcher.beside({"baseline": _probe_plan(plan, launcher.folder.work_folder)}, folder))
    try:
        result, _ = measure_fleet(Fleet(probe.hosts), probe, say, passes=SHORT_PASSES)
    except ProbeFailed as failure:
        if failure.hosts:
            raise BadNodes(str(failure), failure.hosts, failure.diagnosis) from None
        _note(launcher, f"The nodes' speed was not checked. {failure}", say)
        return
    file = save_nodes(folder.path, result)
    # Without either end of a slow link, the other is as good as any node.
    if hosts := [*result.slow_nodes, *(ends[1] for ends in result.slow_links)]:
        reasons = first_few([part.text.rstrip(".") for part in result.slow], limit=4)
        raise BadNodes(f"{reasons}. All figures are in {file}.", list(dict.fromkeys(hosts)))
    _note(launcher, f"The check of the nodes' speed says: {result.headline.rstrip('.')}.", say)


def _note(launcher: Launcher, sentence: str, say: Say) -> None:
    """Say a sentence, and add it to the baseline's notes, which the result takes over."""
    say(sentence)
    plan = launcher.plans["baseline"]
    stack = plan.stack.model_copy(update={"notes": (*plan.stack.notes, sentence)})
    launcher.plans = {**launcher.plans, "baseline": replace(plan, stack=stack)}


def _probe_plan(plan: ArmPlan, work: Path) -> ArmPlan:
    """Plan the probe in an arm's stack, without the arm's private copy of the project."""
    spec, source = probe_spec(plan.spec), plan.stack.source
    if source and not spec.cluster.shares_files:
        # The nodes have the project only in that copy.
        mounts = tuple(
            each for each in spec.baseline.mounts if each[0] == "/" and not each.startswith(f"{source.root}/")
        )
        spec = spec.model_copy(update={"folder": work, "baseline": spec.baseline.model_copy(update={"mounts": mounts})})
    stack = plan.stack.model_copy(update={"source": None})
    return ArmPlan("baseline", spec, FRAMEWORK, spec.workload, stack, plan.libraries, cache_suffix="-probe")

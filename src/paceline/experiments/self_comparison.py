"""Between steps 2 and 3: ends a gate that would compare a library with itself, before any node is leased."""

from paceline.experiments.prepare import Experiment
from paceline.experiments.proofs import Stacks
from paceline.experiments.publish import publish_workload
from paceline.records.result import GateResult, RunResult
from paceline.spec.model import Spec
from paceline.stacks.swap import foresee_same_builds
from paceline.store.folder import RunFolder
from paceline.verdict.results import invalid


def publish_self_comparisons(experiment: Experiment) -> dict[RunFolder, GateResult | RunResult]:
    """Publish `invalid` for each workload whose arms are known to have the same build, and return those results."""
    if experiment.kind != "gate":
        return {}
    results = {}
    for spec, stacks, folder in experiment.workloads:
        if result := self_comparison(spec, stacks):
            results[folder] = publish_workload(folder, result, notify=folder == experiment.folder)
    return results


def self_comparison(spec: Spec, stacks: Stacks) -> GateResult | None:
    """Return `invalid` if the arms' files show that they have the same build."""
    if not (problems := foresee_same_builds(spec, stacks)):
        return None
    result = invalid("the swap is not proven", *problems, "The files showed this, so nothing was launched.")
    notes = tuple(dict.fromkeys(note for stack in stacks.values() for note in stack.notes))
    return result.model_copy(update={"tolerance": spec.gate.tolerance, "notes": notes})

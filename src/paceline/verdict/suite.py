"""The result of several workloads or points together."""

from collections import Counter
from collections.abc import Sequence

from paceline.records.phrases import first_few
from paceline.records.result import AnySuiteResult, GateResult, RunResult, SuiteResult, SuiteRunResult
from paceline.verdict.judge import WORST_FIRST
from paceline.verdict.matrix import find_scaling, rank_candidates


def judge_suite(results: Sequence[GateResult | RunResult]) -> AnySuiteResult:
    """Give a suite the worst of its results, and a matrix its ranking and its scaling too."""
    slow = tuple(dict.fromkeys(host for result in results for host in result.slow_nodes))
    remark = f". Slow nodes held it up: {first_few(slow)}" if slow else ""
    if runs := tuple(result for result in results if isinstance(result, RunResult)):
        failed = sum(not run.ok for run in runs)
        headline = f"Failed: {failed} of {len(runs)}" if failed else f"Finished: all {len(runs)}"
        return SuiteRunResult(
            ok=not failed, results=runs, headline=headline + remark, scaling=find_scaling(runs), slow_nodes=slow
        )
    gates = tuple(result for result in results if isinstance(result, GateResult))
    counts, scaling = Counter(gate.verdict for gate in gates), find_scaling(gates)
    found = [verdict for verdict in WORST_FIRST if counts[verdict]]
    headline = f"{found[0].capitalize()}: {', '.join(f'{counts[verdict]} {verdict}' for verdict in found)}"
    if any(sweep.regression_grows for sweep in scaling):
        headline += ". A regression grows with scale"
    ranking = rank_candidates(gates) if any(gate.point for gate in gates) else ()
    return SuiteResult(
        verdict=found[0], results=gates, headline=headline + remark, ranking=ranking, scaling=scaling, slow_nodes=slow
    )

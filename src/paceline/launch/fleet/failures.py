"""Which nodes a crash or a hang of the probe is held against."""

import re
from collections.abc import Mapping, Sequence

from paceline.frameworks.nodes.probe import read_reports
from paceline.launch.live import LiveLaunch, RankState
from paceline.records.diagnosis import Diagnosis
from paceline.records.errors import PacelineError
from paceline.records.launch import Failure
from paceline.records.phrases import first_few

_TIMEOUT = re.compile(r"DEADLINE_EXCEEDED|timed out", re.I)


class ProbeFailed(PacelineError):
    """The nodes could not be measured. There are no `hosts` if all fared alike, as they do with a broken stack."""

    def __init__(self, message: str, hosts: Sequence[str] = (), diagnosis: Diagnosis | None = None) -> None:
        super().__init__(message)
        self.hosts, self.diagnosis = tuple(hosts), diagnosis


def explain_failure(live: LiveLaunch, failure: Failure, lost: Mapping[int, str]) -> ProbeFailed:
    """Say what ended a launch of the probe. `lost` has the nodes that were given up, and why."""
    ranks, what = _first_cause(live, lost)
    hosts = list(dict.fromkeys(rank.slot.machine.host for rank in ranks))
    diagnosis = failure.diagnosis if failure.diagnosis and failure.diagnosis.cause not in ("unknown", "hang") else None
    message = f"The probe failed on {first_few(hosts)}: {what.rstrip('.')}. See {ranks[0].slot.log}."
    everywhere = len(hosts) == live.plan.spec.cluster.nodes and not lost
    return ProbeFailed(message, () if everywhere else hosts, diagnosis)


def _first_cause(live: LiveLaunch, lost: Mapping[int, str]) -> tuple[list[RankState], str]:
    """Return the ranks that failed by themselves and how, going from the surest sign to the weakest."""
    processes = live.plan.spec.cluster.processes
    if lost:
        return [live.ranks[node * processes] for node in lost], next(iter(lost.values()))
    if frozen := [rank for rank in live.ranks if rank.exit and rank.exit["frozen"]]:
        return frozen, "its process was stopped, and the others waited for it"
    errors = {rank.slot.rank: text for rank in live.ranks if (text := _error(rank))}
    ended = sorted(filter(_crash, live.ranks), key=lambda rank: rank.ended)
    if ended and ended[0].slot.rank not in errors:
        # The others die in the wake of the first, unless all die in the same way.
        alike = [rank for rank in ended if _crash(rank) == _crash(ended[0])]
        return alike if len(alike) == len(live.ranks) else ended[:1], f"it {_crash(ended[0])}"
    if not errors:
        return _furthest_behind(live.ranks), f"it hung, with {live.failure.detail if live.failure else 'no progress'}"
    first = ended[0].slot.rank if ended else min(errors)
    silent = [rank for rank in _furthest_behind(live.ranks) if rank.slot.rank not in errors]
    if silent and _TIMEOUT.search(errors[first]):
        return silent, f"it hung, and {live.ranks[first].name} gave up waiting ({errors[first]})"
    return [live.ranks[rank] for rank in dict.fromkeys([first, *errors])], errors[first]


def _furthest_behind(ranks: Sequence[RankState]) -> list[RankState]:
    """Find the ranks that have reached the fewest turns, for which the others wait."""
    reached = [sum("turn" in report for report in read_reports(rank.lines)) for rank in ranks]
    fewest = min(reached)
    return [rank for rank, turns in zip(ranks, reached, strict=True) if turns == fewest]


def _error(rank: RankState) -> str | None:
    return next((report["error"] for report in read_reports(rank.lines) if "error" in report), None)


def _crash(rank: RankState) -> str | None:
    """Say how a rank ended, if it failed before it was stopped."""
    return rank.exit["outcome"] if rank.exit and rank.exit["code"] and not rank.exit["stopped"] else None

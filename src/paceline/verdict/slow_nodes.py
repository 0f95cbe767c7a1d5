"""Names the nodes that set the pace of a run."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from paceline.records.base import ARMS, Arm
from paceline.records.fleet.pace import NodePace
from paceline.records.launch import Launch
from paceline.records.phrases import first_few
from paceline.records.profile import Finding
from paceline.records.result import GateResult, Judged, RunResult, Verdict
from paceline.stats.pace import Lag, find_device_lags, find_lags
from paceline.verdict.failures import is_failure

# An arm's latest launches are looked at twice: many show a faint sign, and few a node that has just become slow.
_MANY_LAUNCHES, _FEW_LAUNCHES = 8, 2
_MOST_DESCRIBED = 8
_SETS_THE_PACE = "A slow node sets the pace of the others, and can hide a regression."
_NOT_BLAMED = "That is not blamed on the node"

# By node.
Lags = dict[int, list[Lag]]


class _NodeComparison(NamedTuple):
    """What some launches on the same hosts show of them."""

    # Of the latest launch that has them, with a trace if any has one.
    paces: Sequence[NodePace]
    slow: Lags
    # Nodes that hold up one arm and not the other, and how rank 0's own tasks hold up the rest.
    in_one_arm: dict[Arm, Lags]
    rank_0: Sequence[Lag] = ()

    @property
    def slow_hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.paces[node].host for node in self.slow))

    def name(self, node: int) -> str:
        """Name a node by its host, and by its number if the nodes share one."""
        host = self.paces[node].host
        return f"{node} ({host})" if self.paces[node - 1].host == host else host


def find_slow_nodes(launches: Sequence[Launch]) -> tuple[str, ...]:
    """List the hosts that are clearly slower than their peers, among those of the latest of these launches."""
    groups = _by_hosts(launches)
    if not groups or not _are_on_latest_hosts(groups[-1], launches):
        return ()
    return _compare(groups[-1]).slow_hosts


def with_slow_nodes(result: Judged, launches: Sequence[Launch]) -> Judged:
    """Add the slow nodes of a run's launches to its result."""
    if not (groups := _by_hosts(launches)):
        return result
    latest, notes = _compare_and_note(groups, launches)
    return result.model_copy(update=_changes(result, [latest], list(_describe_slow_nodes(latest)), notes))


def with_slow_logs(result: GateResult, launches: Sequence[Launch]) -> GateResult:
    """Do the same for launches made of logs. Each may have had other nodes, and so is looked at alone."""
    comparisons, texts = [], []
    for launch in (each for each in launches if each.paces and not is_failure(each)):
        slow = _by_node(lag for lag in find_lags([launch.paces]) if not lag.is_excused)
        comparisons.append(found := _NodeComparison(launch.paces, slow, {}))
        texts += [f"In {launch.name}: {text}" for text in _describe_slow_nodes(found)]
    return result.model_copy(update=_changes(result, comparisons, texts, ()))


def _compare_and_note(
    groups: Sequence[Sequence[Launch]], launches: Sequence[Launch]
) -> tuple[_NodeComparison, list[str]]:
    """Compare the latest hosts, and make notes of all that names none of them."""
    *earlier, last = groups
    if not _are_on_latest_hosts(last, launches):
        hosts = {rank.host for rank in launches[-1].evidence}
        return _NodeComparison((), {}, {}), list(_notes_on_earlier_hosts(groups, hosts))
    latest = _compare(last)
    untraced = {launch.untraced.rstrip(".") for launch in last if launch.untraced}
    return latest, [
        *_notes_on_earlier_hosts(earlier, {pace.host for pace in latest.paces}),
        *_notes_on_other_lags(latest),
        *(f"The nodes were compared by their step times alone, as {why}." for why in untraced),
    ]


def _changes(
    result: GateResult | RunResult, comparisons: Sequence[_NodeComparison], texts: Sequence[str], notes: Sequence[str]
) -> dict[str, object]:
    """Return the fields of a result that tell of the slow nodes, which `texts` describe."""
    hosts = tuple(dict.fromkeys(host for each in comparisons for host in each.slow_hosts))
    if isinstance(result, RunResult) or not texts:
        return {"slow_nodes": hosts, "notes": (*texts, *result.notes, *notes)}
    found = [Finding(kind="slow-node", text=text) for text in (*texts[:-1], f"{texts[-1]} {_SETS_THE_PACE}")]
    # What explains a regression stays first.
    findings = (*result.findings, *found) if result.verdict == Verdict.REGRESSION else (*found, *result.findings)
    names = list(dict.fromkeys(each.name(node) for each in comparisons for node in each.slow))
    headline = _headline(result, names)
    return {"slow_nodes": hosts, "notes": (*result.notes, *notes), "findings": findings, "headline": headline}


def _by_hosts(launches: Sequence[Launch]) -> list[list[Launch]]:
    """Split the launches whose nodes can be compared wherever the hosts change."""
    sound = [each for each in launches if each.paces and not is_failure(each)]
    return [list(group) for _, group in groupby(sound, key=lambda launch: [pace.host for pace in launch.paces])]


def _are_on_latest_hosts(group: Sequence[Launch], launches: Sequence[Launch]) -> bool:
    """Tell whether the hosts are still those of this group. Launches on newer ones may all have failed."""
    return {rank.host for rank in launches[-1].evidence} <= {pace.host for pace in group[0].paces}


def _compare(launches: Sequence[Launch]) -> _NodeComparison:
    """Find the nodes that lag in every arm, as what one arm alone shows may be its own doing, or in a trace."""
    found = {arm: _find_lags(own) for arm in ARMS if (own := [each for each in launches if each.arm == arm])}
    traced = next((launch.paces for launch in reversed(launches) if launch.paces[0].traced), None)
    in_trace = find_device_lags(traced) if traced else []
    blamed = {arm: _by_node(lag for lag in lags if not lag.is_excused) for arm, lags in found.items()}
    in_every_arm = set.intersection(*map(set, blamed.values())) if "baseline" in blamed else set()
    slow = in_every_arm | {lag.node for lag in in_trace if not lag.is_excused}
    of_baseline = [*found.get("baseline", ()), *in_trace]
    in_one_arm = {arm: {node: lags[node] for node in lags if node not in slow} for arm, lags in blamed.items()}
    return _NodeComparison(
        traced or launches[-1].paces,
        slow=_by_node(lag for lag in of_baseline if lag.node in slow),
        in_one_arm=in_one_arm if len(blamed) > 1 else {},
        rank_0=[] if 0 in slow or launches[-1].pipelined else [lag for lag in of_baseline if lag.is_excused],
    )


def _find_lags(launches: Sequence[Launch]) -> list[Lag]:
    """Find one arm's lags, each with the figures of as many launches as show it."""
    paces, equal_work = [launch.paces for launch in launches[-_MANY_LAUNCHES:]], not launches[-1].pipelined
    recent = find_lags(paces[-_FEW_LAUNCHES:], equal_work=equal_work) if len(paces) > _FEW_LAUNCHES else []
    return list({(lag.node, lag.sign): lag for lag in (*recent, *find_lags(paces, equal_work=equal_work))}.values())


def _by_node(lags: Iterable[Lag]) -> Lags:
    node = attrgetter("node")
    return {number: list(own) for number, own in groupby(sorted(lags, key=node), node)}


def _headline(result: GateResult, names: Sequence[str]) -> str:
    if result.verdict != Verdict.PASS:
        return result.headline
    subject = f"nodes {first_few(names, 3)} are" if len(names) > 1 else f"node {names[0]} is"
    slow = f"{subject} slow and may hide a regression"
    if result.headline.startswith("Pass: "):
        return f"Pass, but {slow}: {result.headline.removeprefix('Pass: ')}"
    return f"{result.headline}. Also, {slow}"


def _describe_slow_nodes(found: _NodeComparison) -> Iterator[str]:
    nodes = list(found.slow)
    for node in nodes[:_MOST_DESCRIBED]:
        yield f"Node {found.name(node)} is slow: {_evidence(found, found.slow[node])}."
    if more := nodes[_MOST_DESCRIBED:]:
        yield f"Also slow: {first_few(list(map(found.name, more)))}."


def _notes_on_other_lags(found: _NodeComparison) -> Iterator[str]:
    """Tell of the first node that holds up the others without being slow itself, for each such reason."""
    for arm, lags in found.in_one_arm.items():
        for node in list(lags)[:1]:
            evidence = _evidence(found, lags[node])
            yield f"In the {arm} alone, node {found.name(node)} lags: {evidence}. {_NOT_BLAMED}."
    if found.rank_0:
        evidence = _evidence(found, found.rank_0)
        yield f"Node {found.name(0)} lags: {evidence}. {_NOT_BLAMED}, as rank 0 also logs and saves."


def _notes_on_earlier_hosts(groups: Sequence[Sequence[Launch]], latest_hosts: set[str]) -> Iterator[str]:
    for group in groups:
        earlier, pairs = _compare(group), sorted({launch.pair + 1 for launch in group})
        which = f"Pairs {pairs[0]} to {pairs[-1]}" if len(pairs) > 1 else f"Pair {pairs[0]}"
        gone = set(earlier.slow_hosts) - latest_hosts
        for node in [node for node in earlier.slow if earlier.paces[node].host in gone][:_MOST_DESCRIBED]:
            evidence = _evidence(earlier, earlier.slow[node])
            yield f"{which} had the slow node {earlier.name(node)}, which has since been replaced: {evidence}."


def _evidence(found: _NodeComparison, lags: Sequence[Lag]) -> str:
    return "; ".join(_describe_lag(lag, found.paces[lag.node]) for lag in lags)


def _describe_lag(lag: Lag, pace: NodePace) -> str:
    shares = f"{lag.own:.0%} of a step, against {lag.others:.0%} on the others"
    device = pace.traced.device if pace.traced else ""
    if lag.sign == "steps":
        return f"its steps take {lag.own - 1:.0%} longer than theirs"
    if lag.sign == "quota":
        usual = f"{lag.others:.3g}" if math.isfinite(lag.others) else "none"
        return f"it keeps using up a CPU quota of {lag.own:.3g} cores, where the others have {usual}"
    if lag.sign == "competitor":
        return f"it gets {lag.own:.2g} of the {lag.others:.3g} cores of its CPU quota, and other processes use the rest"
    if lag.sign == "computing":
        more = f"{lag.own / lag.others - 1:.0%} more" if lag.own < 3 * lag.others else "several times as much"
        return f"it needs {more} CPU time for a step, so its processor is slower or it has more to do"
    return {
        "stopped": f"its process is stopped for {shares}",
        "sleeping": f"its program sleeps for {shares}",
        "queued": f"its threads together queue for a CPU for {shares}, so something else is using its CPUs",
        "device": f"its {device} computes for {shares}, which spend the difference in collectives",
        "device-idle": f"its {device} is outside collectives for {shares}, as it waits for its host",
    }[lag.sign]

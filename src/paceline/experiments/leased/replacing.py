"""Has nodes replaced that are not ready, that fail, or that hold the others up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from paceline.clusters.registry import cluster_of
from paceline.experiments.publish import replacement_note
from paceline.launch.launcher import Launcher
from paceline.launch.profiling.node_traces import with_traced_nodes
from paceline.records.base import Say
from paceline.records.errors import PacelineError
from paceline.records.launch import Launch
from paceline.records.result import GateResult, RunResult
from paceline.spec.model import Spec
from paceline.store.folder import RunFolder
from paceline.verdict.failures import blames_cluster, faulty_node
from paceline.verdict.slow_nodes import find_slow_nodes

# Is given the bad hosts. It raises Resubmitted, or returns the reasons why it does not.
ReplaceNodes = Callable[[Sequence[str]], Sequence[str]]


class Resubmitted(PacelineError):
    """The experiment goes on with other nodes."""


@dataclass
class Replacer:
    """Asks for one lease's bad nodes to be replaced. Each method raises Resubmitted if they are."""

    replace: ReplaceNodes
    hosts: Sequence[str]
    # Whether the spec allows any replacement.
    enabled: bool
    say: Say
    # Why each slow host was kept.
    _kept: dict[str, Sequence[str]] = field(default_factory=dict)
    # The one workload that pays for tracing each set of hosts.
    _traced: dict[tuple[str, ...], RunFolder] = field(default_factory=dict)

    def replace_slow(self, launcher: Launcher, launches: Sequence[Launch]) -> None:
        """Look for slow nodes in a workload's launches so far. On GPUs that first takes a trace."""
        hosts = tuple(machine.host for machine in launcher.nodes.machines)
        if self._traced.setdefault(hosts, launcher.folder) == launcher.folder:
            launches = with_traced_nodes(launcher, launches, self.say)
        if not self.enabled:
            return
        if slow := [host for host in find_slow_nodes(launches) if host in self.hosts and host not in self._kept]:
            self.say(f"The other nodes wait for {', '.join(slow)}.")
            self._kept |= dict.fromkeys(slow, self.replace(slow))

    def replace_failed(self, result: GateResult | RunResult) -> GateResult | RunResult:
        """Replace a node whose failure left no answer. A result that stays says why its bad nodes did."""
        reasons = result.reasons
        if (host := faulty_node(result)) and host in self.hosts:
            self.say(result.reasons[0])
            reasons = (*reasons, *self.replace([host]))
        kept = (f"{host} was kept. {why}" for host in result.slow_nodes for why in self._kept.get(host, ()))
        return result.model_copy(update={"reasons": reasons, "notes": (*result.notes, *kept)})


@dataclass
class SpareNodes:
    """Replaces nodes from those that this process can have without a new job: listed hosts, or its allocation's."""

    spec: Spec
    folder: RunFolder
    _replaced: list[Sequence[str]] = field(default_factory=list)
    _cut_short: Sequence[str] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        return (replacement_note(self._replaced, self._cut_short),) if self._replaced else ()

    def __call__(self, hosts: Sequence[str]) -> Sequence[str]:
        if not (allowed := allowed_replacements(self.spec)):
            return ()
        if len(self._replaced) >= allowed:
            return [f"cluster.replace_bad_nodes ({allowed}) allows no more replacements."]
        cut_short = launches_cut_short(self.folder, self._cut_short)
        if suspicion := suspect_candidate(self._cut_short, cut_short):
            return [suspicion]
        try:
            spec = self.spec.model_copy(update={"cluster": self.spec.cluster.without(hosts)})
            cluster_of(spec).check()
        except PacelineError as error:
            return [f"No other nodes can be had. {str(error).splitlines()[0]}"]
        self.spec, self._cut_short = spec, cut_short
        self._replaced.append(hosts)
        raise Resubmitted(f"Going on with spare nodes in place of {', '.join(hosts)}.")


def allowed_replacements(spec: Spec) -> int:
    # Not every kind of cluster has this key, and the local one only accepts it.
    return getattr(spec.cluster, "replace_bad_nodes", 0) if cluster_of(spec).remote else 0


def launches_cut_short(folder: RunFolder, earlier: Sequence[str]) -> tuple[str, ...]:
    """Add the latest launch of an unfinished workload's candidate, if it never ended or a node's fault ended it."""
    found = list(earlier)
    for member in folder.members() or (folder,):
        if (started := member.started("candidate")) and not member.has_result():
            launch = next((each for each in member.load().launches if each.name == started[-1].name), None)
            if not launch or blames_cluster(launch):
                found.append(str(started[-1].relative_to(folder.path)))
    return tuple(dict.fromkeys(found))


def suspect_candidate(earlier: Sequence[str], cut_short: Sequence[str]) -> str | None:
    """Say why no more nodes are replaced, or a candidate that brings one down now and then would end up passing."""
    if not earlier or len(cut_short) == len(earlier):
        return None
    return f"Different nodes failed under the candidate, in {' and '.join(cut_short)}, so it may be the cause."

"""Has nodes replaced that are not ready, that fail, or that hold the others up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from paceline.records.base import Say
from paceline.records.errors import PacelineError
from paceline.records.launch import Launch
from paceline.records.result import GateResult, RunResult
from paceline.verdict.failures import faulty_node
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

    def replace_slow(self, launches: Sequence[Launch]) -> None:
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

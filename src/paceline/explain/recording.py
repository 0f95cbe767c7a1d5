"""All that is known of one arm, for explaining it."""

from dataclasses import dataclass, field

from paceline.agent.profiling.files import HostSamples
from paceline.explain.code import Code
from paceline.explain.hlo.program import CallStack, HloProgram
from paceline.explain.summary import TraceSummary


@dataclass(frozen=True)
class Recording:
    """Any part may be missing: a trace from elsewhere has no source, and a launch that was scored has no trace."""

    code: Code = field(default_factory=Code)
    step: HloProgram | None = None
    # The program that needs most memory, which is mostly the step, and how much by XLA's own account, or 0.
    largest: HloProgram | None = None
    peak_bytes: int = 0
    # The stacks in which functions were jitted, by their names.
    jit_sites: dict[str, CallStack] = field(default_factory=dict)
    trace: TraceSummary | None = None
    # The other programs that may be the step, if nothing shows which is.
    others: tuple[HloProgram, ...] = ()
    # By rank.
    samples: dict[int, HostSamples] = field(default_factory=dict)
    # What could not be read, each to follow "The baseline's".
    gaps: tuple[str, ...] = ()

    @property
    def programs(self) -> list[HloProgram]:
        """All that have been read. Those that were kept come last, as a compile cache may change the others."""
        traced = [op.program for op in self.trace.slowest.ops] if self.trace else []
        return list(filter(None, dict.fromkeys([*traced, *self.others, self.largest, self.step])))

"""Finds the instruction behind a kernel that ran in a CUDA graph, where its event names only the whole graph."""

import re

from paceline.explain.classify import Instruction, identify, is_attention_kernel
from paceline.explain.hlo.kernels import Kernel, kernels_of
from paceline.explain.hlo.program import HloProgram

GRAPH = "command_buffer"
# A slice or a copy may run as a plain transfer, which has no name.
_MOST_SKIPPED = 3


class GraphKernels:
    """Is asked about each node of a program's graphs once, in the order in which they first ran."""

    def __init__(self, program: HloProgram) -> None:
        self._schedule = list(kernels_of(program).values())
        self._places: dict[str, int] = {}
        for at, kernel in enumerate(self._schedule):
            instruction = kernel.instruction
            body = program.computations.get(instruction.calls[0]) if instruction.calls else None
            # A sort that is fused keeps its own name.
            sorts = [each for each in body.instructions.values() if each.opcode == "sort"] if body else []
            self._places |= {re.sub(r"\W", "_", each.name): at for each in (instruction, *sorts)}
        self._last = -1

    def instruction_of(self, kernel: str) -> str:
        """Return an instruction's name, or nothing.

        XLA names its own kernels after their instructions. A library's is taken for the call that is next in the
        schedule, if that is of its kind, and attention has several kernels to a call.
        """
        # The stages of a sort are numbered.
        for name in (kernel, re.sub(r"__?\d+$", "", kernel)):
            if name in self._places:
                self._last = self._places[name]
                return self._schedule[self._last].instruction.name
        part = identify(kernel, "", Instruction()).part
        first = self._last if part == "attention" else self._last + 1
        for at in range(first, self._last + 2 + _MOST_SKIPPED):
            if 0 <= at < len(self._schedule) and _part_of(self._schedule[at]) == part:
                self._last = at
                return self._schedule[at].instruction.name
        return ""


def _part_of(kernel: Kernel) -> str | None:
    if is_attention_kernel(kernel.instruction.target):
        return "attention"
    if kernel.main.sent:
        return "exposed_communication"
    return "matmul" if kernel.main.flops else None

"""Finds the buffers that are in use at a program's peak, by following its schedule.

It is an estimate: XLA has more rules for when a result overwrites its operand, and leaves gaps between buffers.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from paceline.explain.hlo.program import ArrayShape, Computation, HloInstruction, HloProgram

# Their results are their operands' memory.
_ALIASES = {"bitcast", "while", "opt-barrier", "add-dependency", "dynamic-update-slice"}
_OUT_OF_PLACE = {"dot", "convolution", "custom-call", "copy", "transpose"}
_NESTED = {"while", "call", "conditional"}

# For each element of a result, the numbers of the buffers that hold it.
_Value = list[list[int]]


class Buffer(NamedTuple):
    # The instruction that makes it: a parameter of the program, or a kernel.
    instruction: HloInstruction
    shape: ArrayShape


def arguments(program: HloProgram) -> list[Buffer]:
    instructions = program.computations[program.entry].instructions.values()
    return [Buffer(each, shape) for each in instructions if each.opcode == "parameter" for shape in each.shapes]


def buffers_at_peak(program: HloProgram) -> list[Buffer]:
    """List the arguments, and the temporaries and results that are alive when the most memory is."""

    @cache
    def peak_of(name: str) -> list[Buffer]:
        computation = program.computations.get(name)
        if not computation:
            return []
        buffers, born, values = _allocate(computation, program)
        instructions = list(computation.instructions.values())
        dies = list(born)
        for time, instruction in enumerate(instructions):
            for number in {number for name in instruction.operands for part in values.get(name, ()) for number in part}:
                dies[number] = time
        results = {number for part in values.get(computation.root, ()) for number in part}
        for number in results:
            dies[number] = len(instructions)
        _overwrite_operands(buffers, born, dies)
        # A loop's results replace its operands, and a donated argument takes a result of its shape.
        reused = results if name != program.entry else _taken_by_donation(results, buffers, program)
        counted = [number for number in range(len(buffers)) if number not in reused]
        change = [0] * (len(instructions) + 2)
        for number in counted:
            change[born[number]] += buffers[number].shape.bytes
            change[dies[number] + 1] -= buffers[number].shape.bytes
        live, most, when, inside = 0, -1, 0, list[Buffer]()
        for time, instruction in enumerate(instructions):
            live += change[time]
            nested = (
                max(map(peak_of, instruction.calls), key=total_bytes, default=[])
                if instruction.opcode in _NESTED
                else []
            )
            if live + total_bytes(nested) > most:
                most, when, inside = live + total_bytes(nested), time, nested
        return [*(buffers[number] for number in counted if born[number] <= when <= dies[number]), *inside]

    return [*arguments(program), *peak_of(program.entry)]


def total_bytes(buffers: list[Buffer]) -> int:
    return sum(buffer.shape.bytes for buffer in buffers)


def _allocate(computation: Computation, program: HloProgram) -> tuple[list[Buffer], list[int], dict[str, _Value]]:
    """Return a computation's buffers, the place in its schedule at which each is made, and each instruction's value."""
    buffers, born, values = list[Buffer](), list[int](), dict[str, _Value]()
    for time, instruction in enumerate(computation.instructions.values()):
        opcode = instruction.opcode
        operands = [values.get(name, []) for name in instruction.operands]
        if opcode == "tuple":
            value = [[number for part in operand for number in part] for operand in operands]
        elif opcode == "get-tuple-element" and operands:
            value = operands[0][instruction.index :][:1]
        elif (opcode in _ALIASES or opcode.endswith("-done")) and operands:
            value = operands[0]
        elif opcode in ("parameter", "constant"):
            value = []
        elif (updated := _updated_operand(instruction, computation, program)) is not None:
            value = operands[updated]
        else:
            value = [[len(buffers) + place] for place in range(len(instruction.shapes))]
            buffers += [Buffer(instruction, shape) for shape in instruction.shapes]
            born += [time] * len(instruction.shapes)
        values[instruction.name] = value
    return buffers, born, values


def _overwrite_operands(buffers: list[Buffer], born: list[int], dies: list[int]) -> None:
    """End a buffer early if the last instruction that reads it can write its result there."""
    made = Counter(
        (time, buffer.shape)
        for buffer, time in zip(buffers, born, strict=True)
        if buffer.instruction.opcode not in _OUT_OF_PLACE
    )
    for number, buffer in enumerate(buffers):
        if born[number] < dies[number] and made[dies[number], buffer.shape]:
            made[dies[number], buffer.shape] -= 1
            dies[number] -= 1


def _updated_operand(fusion: HloInstruction, computation: Computation, program: HloProgram) -> int | None:
    """Return the place of the operand that a fusion updates in place, if there is one."""
    body = program.computations.get(fusion.calls[0]) if fusion.opcode == "fusion" and fusion.calls else None
    if not body or not any(each.opcode == "dynamic-update-slice" for each in body.instructions.values()):
        return None
    operands = (computation.instructions.get(name) for name in fusion.operands)
    return next((place for place, each in enumerate(operands) if each and each.shapes == fusion.shapes), None)


def _taken_by_donation(results: set[int], buffers: list[Buffer], program: HloProgram) -> set[int]:
    free: Counter[int] = Counter()
    for argument in arguments(program):
        if argument.instruction.index in program.donated:
            free[argument.shape.bytes] += 1
    taken = set()
    for number in sorted(results):
        if free[size := buffers[number].shape.bytes]:
            free[size] -= 1
            taken.add(number)
    return taken

"""Reads a program from the protocol buffer that a trace holds of it."""

from functools import lru_cache
from typing import Any

from paceline.explain.hlo.program import (
    ArrayShape,
    CallStack,
    Computation,
    Frame,
    HloInstruction,
    HloProgram,
    StackTable,
    array_shape,
)
from paceline.explain.schema import message

# XLA's PrimitiveType, from 1 on.
_TYPE_NAMES = (
    "pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128 f8e5m2 f8e4m3fn s4 u4 "
    "f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1 f4e2m1fn f8e8m0fnu"
)
_DTYPES = dict(enumerate(_TYPE_NAMES.split(), 1))
# Of its PrecisionConfig: the highest precision, and the algorithms that multiply once in another type.
_HIGHEST = 2
_ALGORITHMS = {3: "f16", 4: "f16", 5: "bf16", 6: "bf16", 9: "tf32", 11: "f32", 12: "f64"}


@lru_cache(maxsize=4)
def decode_program(blob: bytes) -> HloProgram | None:
    """Read one module, or return None if it has no code. The traces of all ranks hold the same few."""
    module = message("Hlo").FromString(blob).module
    names = {computation.id: computation.name for computation in module.computations}
    if module.entry_id not in names:
        return None
    stacks, single_frames = _stack_table(module.stacks), dict[Frame, CallStack]()
    schedules = {entry.key: entry.value.ids for entry in module.schedule.sequences}
    computations = {}
    for computation in module.computations:
        by_id = {each.id: each for each in computation.instructions}
        instructions = {}
        for each in (by_id[id] for id in schedules.get(computation.id, by_id) if id in by_id):
            instruction = instructions[each.name] = _instruction(each, by_id, names)
            instruction.stack = stacks.stack(each.metadata.frame)
            if not instruction.stack and each.metadata.file:
                frame = Frame(each.metadata.file, each.metadata.line)
                instruction.stack = single_frames.setdefault(frame, (frame,))
        if instructions:
            root = by_id[computation.root_id].name if computation.root_id in by_id else next(reversed(instructions))
            computations[computation.name] = Computation(instructions, root)
    donated = frozenset(entry.parameter for entry in module.aliases.entries)
    program = HloProgram(module.name, computations, names[module.entry_id], donated)
    return program if program.entry in computations else None


def _instruction(proto: Any, by_id: dict[int, Any], computations: dict[int, str]) -> HloInstruction:
    opcode = proto.opcode
    operands = tuple(by_id[id].name for id in proto.operands if id in by_id)
    instruction = HloInstruction(proto.name, opcode, _shapes(proto.shape), operands, scope=proto.metadata.op_name)
    instruction.target, instruction.index = proto.target, proto.parameter or proto.tuple_index
    if instruction.runs_computations:
        instruction.calls = tuple(sorted(computations[id] for id in proto.calls if id in computations))
    if opcode == "convolution" and instruction.shapes:
        axes = range(len(instruction.shapes[0].dims))
        instruction.summed = tuple(axis for axis in axes if axis != proto.convolution.kernel_output)
    elif opcode in ("dot", "ragged-dot"):
        instruction.summed = tuple(proto.dot.summed or proto.ragged_dot.dot.summed)
    if instruction.summed:
        highest = "highest" if _HIGHEST in proto.precision.operands else ""
        instruction.precision = _ALGORITHMS.get(proto.precision.algorithm, highest)
    if proto.config:
        instruction.read_backend_config(proto.config.decode(errors="replace"))
    return instruction


@lru_cache(maxsize=1 << 14)
def _shapes(packed: bytes) -> tuple[ArrayShape, ...]:
    shape = message("Shape").FromString(packed)
    dtype = _DTYPES.get(shape.type, "unknown")
    if dtype == "tuple":
        return tuple(array for element in shape.elements for array in _shapes(element))
    return (array_shape(dtype, tuple(shape.dims), tuple(shape.layout.order)),)


def _stack_table(index: Any) -> StackTable:
    files, functions, locations = (dict(enumerate(each, 1)) for each in (index.files, index.functions, index.locations))
    table = {}
    for number, frame in enumerate(index.frames, 1):
        if at := locations.get(frame.location):
            table[number] = Frame(files.get(at.file, ""), at.line, functions.get(at.function, "")), frame.parent
    return StackTable(table)

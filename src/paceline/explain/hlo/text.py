"""Reads a program from HLO text, as JAX prints it and as XLA dumps it. A line that is not understood is counted."""

import re
from collections.abc import Iterable
from functools import lru_cache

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

_MODULE = re.compile(r"HloModule ([^\s,]+)")
_DONATED = re.compile(r"\((\d+), \{[\d, ]*\}, (?:may|must)-alias\)")
_COMPUTATION = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (?>(\(.*?\)|\S+) ([\w\-]+)\()(.*?)\)(?:, (?=[\w\-]+=)(.*))?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\](?:\{([\d,]*))?")
_OPERAND = re.compile(r"(?<![\w.\-])([\w.\-]++)(?=, |$)")
_CALLED = re.compile(r"\b(?:calls|body|condition|to_apply|true_computation|false_computation)=%?([\w.\-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")
_QUOTED = r'"((?:[^"\\]|\\.)*+)"'
_SCOPE, _SOURCE_FILE, _TARGET = (re.compile(f"{key}={_QUOTED}") for key in ("op_name", "source_file", "call_target"))
_FRAME_NUMBER, _SOURCE_LINE, _INDEX = (
    re.compile(rf"\b{key}=(\d+)") for key in ("stack_frame_id", "source_line", "index")
)
_CONTRACTING = re.compile(r"lhs_contracting_dims=\{([\d,]*)\}")
_KERNEL_LABELS = re.compile(r"dim_labels=\w+_(\w+)->")
_ALGORITHM = re.compile(r"algorithm=dot_([a-z]+\d+)_[a-z]+\d+_f\d+\b")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")
_TABLE_ROW = re.compile(r"(\d+) (.*)")


def parse_program(lines: Iterable[str]) -> HloProgram | None:
    """Read one module, or return None if the text holds none."""
    return _Parser().parse(lines)


class _Parser:
    def __init__(self) -> None:
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        # The tables come before the first instruction.
        self._stacks: StackTable | None = None
        self._single_frames: dict[tuple[str, str], CallStack] = {}

    def parse(self, lines: Iterable[str]) -> HloProgram | None:
        program = HloProgram("", {}, "", frozenset())
        table, name, body, root = None, "", None, ""
        for line in map(str.rstrip, lines):
            if body is not None and (found := _INSTRUCTION.match(line)):
                body[found[2]] = self._instruction(found)
                root = found[2] if found[1] else root
            elif body is not None and line.startswith("}"):
                if body:
                    program.computations[name] = Computation(body, root or next(reversed(body)))
                body = None
            elif body is not None:
                program.unread += " = " in line
            elif found := _MODULE.match(line):
                program.name, program.donated = found[1], frozenset(map(int, _DONATED.findall(line)))
            elif line in _TABLES:
                table = self._tables[line]
            elif table is not None and (found := _TABLE_ROW.match(line)):
                table[int(found[1])] = found[2]
            elif found := _COMPUTATION.match(line):
                name, root = found[2], ""
                body = dict[str, HloInstruction]()
                program.entry = name if found[1] else program.entry
        return program if program.name and program.entry in program.computations else None

    def _instruction(self, found: re.Match[str]) -> HloInstruction:
        _, name, shape, opcode, inside, attributes = found.groups("")
        operands = () if opcode in ("constant", "parameter") else tuple(_OPERAND.findall(inside))
        instruction = HloInstruction(name, opcode, _shapes(shape), operands)
        if opcode == "parameter" and inside.isdecimal():
            instruction.index = int(inside)
        if not attributes:
            return instruction
        attributes, _, config = attributes.partition("backend_config=")
        attributes, _, metadata = attributes.partition("metadata={")
        self._read_metadata(instruction, metadata)
        if instruction.runs_computations:
            branches = (each for group in _BRANCHES.findall(attributes) for each in _OPERAND.findall(group))
            instruction.calls = tuple(sorted((*_CALLED.findall(attributes), *branches)))
        elif opcode == "get-tuple-element" and (index := _INDEX.search(attributes)):
            instruction.index = int(index[1])
        elif opcode == "custom-call" and (target := _TARGET.search(attributes)):
            instruction.target = target[1]
        elif opcode in ("dot", "ragged-dot", "convolution"):
            _read_product(instruction, attributes)
        if config:
            instruction.read_backend_config(config)
        return instruction

    def _read_metadata(self, instruction: HloInstruction, metadata: str) -> None:
        if scope := _SCOPE.search(metadata):
            instruction.scope = _unescape(scope[1])
        if number := _FRAME_NUMBER.search(metadata):
            self._stacks = self._stacks or self._stack_table()
            instruction.stack = self._stacks.stack(int(number[1]))
        if (
            not instruction.stack
            and (file := _SOURCE_FILE.search(metadata))
            and (line := _SOURCE_LINE.search(metadata))
        ):
            key = file[1], line[1]
            if key not in self._single_frames:
                self._single_frames[key] = (Frame(_unescape(file[1]), int(line[1])),)
            instruction.stack = self._single_frames[key]

    def _stack_table(self) -> StackTable:
        files, functions = (
            {number: _unescape(row[1:-1]) for number, row in self._tables[name].items()} for name in _TABLES[:2]
        )
        locations, frames = (
            {number: _fields(row) for number, row in self._tables[name].items()} for name in _TABLES[2:]
        )
        # The first frame has no caller, and some releases print each caller's number one too high.
        surplus = frames.get(1, {}).get("parent_frame_id", 0)
        table = {}
        for number, fields in frames.items():
            at = locations.get(fields.get("file_location_id", 0), {})
            file, function = files.get(at.get("file_name_id", 0), ""), functions.get(at.get("function_name_id", 0), "")
            table[number] = Frame(file, at.get("line", 0), function), fields.get("parent_frame_id", 0) - surplus
        return StackTable(table)


def _read_product(instruction: HloInstruction, attributes: str) -> None:
    if contracting := _CONTRACTING.search(attributes):
        instruction.summed = _numbers(contracting[1])
    elif labels := _KERNEL_LABELS.search(attributes):
        instruction.summed = tuple(axis for axis, label in enumerate(labels[1]) if label != "o")
    if algorithm := _ALGORITHM.search(attributes):
        instruction.precision = algorithm[1]
    elif "operand_precision={highest" in attributes:
        instruction.precision = "highest"


@lru_cache(maxsize=1 << 14)
def _shapes(text: str) -> tuple[ArrayShape, ...]:
    return tuple(array_shape(dtype, _numbers(dims), _numbers(layout)) for dtype, dims, layout in _ARRAY.findall(text))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,18}", text)))


def _fields(row: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d{1,18})", row)}


def _unescape(text: str) -> str:
    """Undo C's escapes, in which XLA writes quotes and the bytes of letters beyond ASCII."""
    if "\\" not in text:
        return text
    return text.encode().decode("unicode_escape", "replace").encode("latin-1", "replace").decode(errors="replace")

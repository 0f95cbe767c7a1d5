"""Matches the lines of the two arms through the difference between their code, and knows which were edited."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher, get_close_matches
from pathlib import PurePosixPath

from paceline.explain.code import Code
from paceline.explain.hlo.program import CallStack, Frame
from paceline.records.base import ARMS, Arm
from paceline.records.profile import Excerpt

# In a larger block of replaced lines, none is searched for its likeness.
_MOST_COMPARED = 2500
_EXCERPT_RADIUS, _LONGEST_LINE = 3, 200
_COMMENT = re.compile(r"""(^|\s+)#[^'"]*$|^#.*""")

Line = tuple[str, int]


@dataclass
class _Difference:
    # The candidate's line for each of the baseline's. One that is gone has its replacement, or the line before.
    moved: dict[Line, Line] = field(default_factory=dict)
    # The lines that the other arm lacks, with their text.
    edited: dict[Arm, dict[Line, str]] = field(default_factory=lambda: {arm: {} for arm in ARMS})


class Edits:
    """Puts both arms' frames at the candidate's lines.

    `stacks` are those of each arm's operations. A line on which only one arm has any counts as edited, as when a
    setting takes another branch. Where there is no source, they stand in for it.
    """

    def __init__(self, code: Mapping[Arm, Code], stacks: Mapping[Arm, Iterable[tuple[CallStack, str]]]) -> None:
        self.code = code
        used = {arm: _used_lines(code[arm], stacks[arm]) for arm in ARMS}
        self._has_source = all(code[arm].files for arm in ARMS)
        texts = {arm: _source_lines(code[arm]) if self._has_source else used[arm] for arm in ARMS}
        self._difference = _compare(texts["baseline"], texts["candidate"], self._pair_files(texts))
        before, after = ({(file, line) for file, lines in used[arm].items() for line in lines} for arm in ARMS)
        moved = self._difference.moved
        self._in_one_arm: dict[Arm, set[Line]] = {
            "baseline": {line for line in before if moved.get(line) not in after},
            "candidate": after - {moved.get(line) for line in before},
        }
        self._functions = {
            (file, line): text.partition(" ")[0]
            for file, lines in used["candidate"].items()
            for line, text in lines.items()
        }
        self._places: dict[Frame, Frame] = {}

    @property
    def has_edits(self) -> bool:
        """Whether the source is known to differ."""
        return self._has_source and any(self._difference.edited.values())

    def place(self, arm: Arm, frame: Frame) -> Frame:
        """Return where one of an arm's own frames is in the candidate."""
        if arm == "candidate":
            return frame
        if frame not in self._places:
            file, line = self._difference.moved.get(frame[:2], frame[:2])
            function = self.code["candidate"].function_at(file, line) or self._functions.get((file, line))
            self._places[frame] = Frame(file, line, function or frame.function)
        return self._places[frame]

    def is_edited(self, arm: Arm, frame: Frame) -> bool:
        return frame[:2] in self._difference.edited[arm] or frame[:2] in self._in_one_arm[arm]

    def innermost_edit(self, arm: Arm, frames: CallStack) -> Frame | None:
        return next((self.place(arm, frame) for frame in frames if self.is_edited(arm, frame)), None)

    def mentioning(self, pattern: str, *, near: Frame | None = None) -> Frame | None:
        """Find an edited line whose old or new text matches, as close as possible to a place."""
        found = [place for place, text in self._edited_places() if re.search(pattern, text, re.I)]
        if not near:
            return next(iter(found), None)
        return min(found, key=lambda place: _distance(place, near), default=None)

    def in_function_of(self, frame: Frame) -> Frame | None:
        """Find the nearest edited line in the same function."""
        nearest = self.mentioning("", near=frame)
        return nearest if nearest and (nearest.file, nearest.function) == (frame.file, frame.function) else None

    def excerpt(self, file: str, line: int) -> Excerpt | None:
        lines = self.code["candidate"].lines(file)
        if not 0 < line <= len(lines) or not any(lines):
            return None
        numbers = range(max(1, line - _EXCERPT_RADIUS), min(len(lines), line + _EXCERPT_RADIUS) + 1)
        return Excerpt(
            file=file,
            line=line,
            first=numbers[0],
            lines=tuple(lines[number - 1][:_LONGEST_LINE] for number in numbers),
            changed=tuple(number for number in numbers if (file, number) in self._difference.edited["candidate"]),
        )

    def _edited_places(self) -> Iterable[tuple[Frame, str]]:
        for arm in reversed(ARMS) if self._has_source else ():
            switched = {(file, line): self.code[arm].line(file, line) for file, line in sorted(self._in_one_arm[arm])}
            for (file, line), text in (self._difference.edited[arm] or switched).items():
                if not text.startswith(("import ", "from ")):
                    yield self.place(arm, Frame(file, line, self.code[arm].function_at(file, line) or "")), text

    def _pair_files(self, texts: Mapping[Arm, Mapping[str, object]]) -> dict[str, str]:
        """Find the candidate's file for each of the baseline's: by its module, else its name, else its last part."""
        before, after = (self.code[arm].files for arm in ARMS)
        by_module = {file.module: name for name, file in after.items() if name in texts["candidate"]}
        by_last_part = {PurePosixPath(name).name: name for name in texts["candidate"]}
        pairs = {}
        for name in texts["baseline"]:
            same = name if name in texts["candidate"] else by_last_part.get(PurePosixPath(name).name)
            if other := (name in before and by_module.get(before[name].module)) or same:
                pairs[name] = other
        return pairs


def _distance(place: Frame, near: Frame) -> tuple[bool, bool, int]:
    return place.file != near.file, place.function != near.function, abs(place.line - near.line)


def _source_lines(code: Code) -> dict[str, dict[int, str]]:
    """Return each file's lines of code by number, without indentation and comments."""
    return {
        name: {number: text for number, line in enumerate(code.lines(name), 1) if (text := _code_of(line))}
        for name in code.files
    }


def _code_of(line: str) -> str:
    line = line.strip()[:1000]
    return _COMMENT.sub("", line) if "#" in line else line


def _used_lines(code: Code, stacks: Iterable[tuple[CallStack, str]]) -> dict[str, dict[int, str]]:
    """Describe each line that has operations by its function and by what JAX calls them."""
    primitives: dict[Frame, set[str]] = defaultdict(set)
    for stack, primitive in stacks:
        for depth, frame in enumerate(code.own_frames(stack)):
            primitives[frame].add("" if depth else primitive)
    files: dict[str, dict[int, str]] = defaultdict(dict)
    for frame in sorted(primitives):
        files[frame.file][frame.line] = " ".join([frame.function, *sorted(primitives[frame])])
    return files


def _compare(
    before: Mapping[str, Mapping[int, str]], after: Mapping[str, Mapping[int, str]], pairs: Mapping[str, str]
) -> _Difference:
    difference = _Difference()
    moved, gone, new = difference.moved, difference.edited["baseline"], difference.edited["candidate"]
    for name, lines in before.items():
        other = pairs.get(name, name)
        old_numbers, new_numbers = list(lines), list(after.get(other, ()))
        old_texts, new_texts = list(lines.values()), list(after.get(other, {}).values())
        blocks = (
            [("equal", 0, len(lines), 0, len(lines))]
            if old_texts == new_texts
            else SequenceMatcher(None, old_texts, new_texts).get_opcodes()
        )
        for tag, old_start, old_end, new_start, new_end in blocks:
            block = new_texts[new_start:new_end]
            if tag != "equal":
                new |= {(other, new_numbers[at]): new_texts[at] for at in range(new_start, new_end)}
            for offset, at in enumerate(range(old_start, old_end)):
                if tag != "equal":
                    gone[name, old_numbers[at]] = old_texts[at]
                    is_small = len(block) * (old_end - old_start) <= _MOST_COMPARED
                    alike = get_close_matches(old_texts[at], block, 1, 0.5) if is_small else []
                    offset = block.index(alike[0]) if alike else min(offset, len(block) - 1)
                if new_numbers:
                    moved[name, old_numbers[at]] = other, new_numbers[max(0, new_start + offset)]
    for name in after.keys() - pairs.values():
        new |= {(name, number): text for number, text in after[name].items()}
    _follow_moved_lines(difference)
    return difference


def _follow_moved_lines(difference: _Difference) -> None:
    """Take a line that is gone in one place and new in another for the same, if no other edited line reads like it."""
    gone, new = (difference.edited[arm] for arm in ARMS)
    times_gone, times_new = Counter(gone.values()), Counter(new.values())
    new_place = {text: line for line, text in new.items()}
    for line, text in list(gone.items()):
        if times_gone[text] == times_new[text] == 1:
            difference.moved[line] = new_place[text]
            del gone[line], new[new_place[text]]

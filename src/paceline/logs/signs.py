"""Reads one log for signs of failure, and notes which of them training survived."""

import re
from dataclasses import dataclass, field

from paceline.frameworks.registry import log_formats
from paceline.logs.files import LogFile
from paceline.logs.hosts import Hosts
from paceline.logs.repeats import Repeats, message
from paceline.logs.rulebook import Kind, Sign, classify
from paceline.logs.scan import Line, scan
from paceline.logs.steps import is_heading

# Another rank may still print the step that was under way.
_STEPS_TO_SURVIVE = 2
_MAX_ERROR_LINES = 5
_TRACEBACK_LINES = 40
_EXCEPTION = re.compile(r"(Error|Exception)(: |$)")


@dataclass
class Occurrence:
    """The first line with a sign, how often the sign came, and how many training steps followed."""

    sign: Sign
    line: Line
    times: int = 0
    later_steps: int = 0


@dataclass
class LogSigns:
    """The signs of failure in one log, gathered line by line."""

    log: LogFile
    hosts: Hosts
    # The first line of each sign since training last went on.
    active: dict[Sign, Occurrence] = field(default_factory=dict)
    # The latest signs that training survived.
    survived: dict[Sign, Occurrence] = field(default_factory=dict)
    # The earliest different errors since training last went on.
    error_lines: dict[str, Line] = field(default_factory=dict)
    last: Line | None = None
    trained: bool = False
    # Whether any line looks like a job's output.
    recognised: bool = False
    # Line numbers: the last at which a handled exception may still be printed, and that of the latest error.
    _excused_until: int = 0
    _last_error: int = 0

    def first(self, *kinds: Kind) -> Occurrence | None:
        """The earliest active sign of one of these kinds."""
        return next((each for each in self.active.values() if each.sign.kind in kinds), None)

    @property
    def ends_in_errors(self) -> bool:
        """Whether the log ends in errors without ever having trained."""
        if self.trained or not self._last_error or not self.last:
            return False
        return self.last.number - self._last_error < _MAX_ERROR_LINES

    def add(self, sign: Sign, line: Line) -> None:
        """Take in the next line that is a sign of something."""
        if sign.kind == "progress":
            self._note_steps(line.times)
        elif sign.kind == "unstuck":
            self._last_error = 0
            self.active = {key: each for key, each in self.active.items() if "stuck" not in each.line.text}
        elif sign.kind == "excuse":
            self._excused_until = line.number + _TRACEBACK_LINES
        elif line.number <= self._excused_until and _EXCEPTION.search(line.text):
            self._excused_until = 0
        elif "Traceback (most recent" in line.text and sign.kind == "log":
            # The log may be cut off before the exception.
            if line.number > self._excused_until:
                self._last_error = line.number
        elif sign.kind not in ("harmless", "remark", "log"):
            self.active.setdefault(sign, Occurrence(sign, line)).times += line.times
            if sign.kind != "hint":
                self._last_error = line.number
            if len(self.error_lines) < _MAX_ERROR_LINES:
                self.error_lines.setdefault(message(line.text), line)

    def _note_steps(self, steps: int) -> None:
        """Count training steps, and move the signs that enough of them followed to `survived`."""
        self.trained = True
        # What led to a fall-back to the CPU lasts as long as the fall-back does.
        for sign, occurrence in reversed(list(self.active.items())):
            if sign.kind == "cause" and sign.rule and sign.rule.lasting:
                break
            occurrence.later_steps += steps
            if occurrence.later_steps >= _STEPS_TO_SURVIVE and sign.kind != "exit":
                self.survived[sign] = self.active.pop(sign)
                self.error_lines.clear()


def find_signs(log: LogFile, repeats: Repeats, *, host: str | None = None) -> LogSigns:
    """Read a log for signs of failure, and add its lines to `repeats`. `host` wrote it, where that is known."""
    name = log.name
    found = LogSigns(log, Hosts(log, known=host))
    step_finders = [re.compile(each.pattern).search for each in log_formats()]
    step = Sign("progress", "")
    for line in scan(log):
        signs = classify(line.text)
        sign = signs[0] if signs else None
        if sign is None or sign.kind in ("remark", "odd", "log"):
            match = next(filter(None, (find(line.text) for find in step_finders)), None)
            sign = step if match and not is_heading(match) else sign
        found.recognised |= sign is step or any(each.kind != "odd" for each in signs)
        if sign:
            found.add(sign, line)
        if sign and sign.kind == "cause":
            # One line can give both a fall-back to the CPU and the reason for it.
            for lasting in (each for each in signs[1:] if each.kind == "cause" and each.rule and each.rule.lasting):
                found.add(lasting, line)
        if sign and sign.kind == "hint" and not any(each.kind == "remark" for each in signs):
            # A hint alone is no failure, but its line may also say that the job ended.
            for ending in (each for each in signs if each.kind in ("death", "exit")):
                found.add(ending, line)
        if sign is None or sign.kind != "progress":
            repeats.add(name, line)
        found.hosts.note(line.text)
        found.last = line
    return found

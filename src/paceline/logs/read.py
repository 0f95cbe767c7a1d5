"""Reads the steps and the steady-state speed from a log made anywhere."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from paceline.frameworks.registry import log_formats
from paceline.logs.files import LogFile, NotTextError, find_logs
from paceline.logs.ranks import merge_ranks
from paceline.logs.repeats import Repeats
from paceline.logs.scan import scan
from paceline.logs.steps import Parsed, parse_lines
from paceline.logs.work import stated_work
from paceline.records.errors import InputError
from paceline.records.reading import Reading
from paceline.records.steps import Size, Step, Summary, median_sizes
from paceline.stats.pace import paces_of_logs
from paceline.stats.steady import cost, find_dropped, logged_startup, median_of, summarise

_MAX_NODE_DIFFERENCE = 0.02
# Nodes that are ended together may still be this many steps apart.
_MAX_STEPS_APART = 2
_NAMED_LIKE_A_LOG = re.compile(r"\.(log|out|err|txt)(\.\w+)?$", re.I)


def read_log(path: str | os.PathLike[str]) -> Reading:
    """Read one job: a log, a compressed log, a folder of its nodes' logs, or `-` for standard input."""
    parser = _JobParser()
    parsed = {log: each for log in find_logs(path) if (each := parser.parse(log)).format}
    if not parsed:
        name = LogFile(Path(path)).name
        raise InputError(
            f"{name} {'has no training steps' if parser.lines else 'is empty'}. Looked for the step lines "
            f"or result rows of: {', '.join(each.name for each in log_formats())}. "
            "If the job failed before its first step, try `paceline diagnose`."
        )
    _check_one_job(path, parsed, parser.work)
    format_name = next(each.format for each in parsed.values() if each.format)
    job = merge_ranks(parsed.values())
    logged = dict(_steps_by_rank(parsed))
    problems = (*parser.problems, *_short_ranks(logged))
    steps, rows = job.steps, tuple(_rows_of(parsed.values()))
    dropped = find_dropped(steps)
    summary = summarise(steps, dropped)
    non_finite = (step.step for step in steps if step.loss is not None and not math.isfinite(step.loss))
    non_finite_step = next(non_finite, None)
    unsteady = _why_unsteady(steps, summary, non_finite_step)
    startups = [logged_startup(each.steps) for each in parsed.values()]
    return Reading(
        format=format_name,
        steps=steps,
        summary=Summary() if unsteady else summary,
        dropped=dropped,
        no_steady_state=unsteady,
        non_finite_step=non_finite_step,
        sizes=median_sizes(rows),
        rows=rows,
        work={name: " and ".join(values) for name, values in parser.work.items()},
        repeats=parser.repeats.floods(),
        notes=(*problems, *parser.notes, *_speed_notes(parsed)),
        highest_losses=job.highest_losses,
        logging_ranks=len(logged),
        paces=paces_of_logs(
            {name: each.steps for name, each in zip(_node_names(list(parsed)), parsed.values(), strict=True)}
        ),
        rounding=job.rounding,
        startup=max((each for each in startups if each is not None), default=None),
        problems=problems,
    )


class _JobParser:
    """Parses a job's steps, and notes all else in the same pass, as standard input can be read only once."""

    def __init__(self) -> None:
        self.lines = 0
        self.repeats = Repeats()
        # The values of each name, and the log that first stated each.
        self.work: dict[str, dict[str, str]] = defaultdict(dict)
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._finders = [re.compile(each.pattern).search for each in log_formats()]

    def parse(self, log: LogFile) -> Parsed:
        try:
            parsed = parse_lines(self._step_lines(log), log_formats())
        except NotTextError as error:
            if not log.in_folder:
                raise
            if _NAMED_LIKE_A_LOG.search(log.name):
                self.problems.append(str(error))
            return Parsed()
        if parsed.restarted:
            self.problems.append(
                f"{log.name} goes through its steps more than once, as joined logs and restarted jobs do. "
                "The first report of each step is used."
            )
        return parsed

    def _is_step(self, text: str) -> bool:
        return any(find(text) for find in self._finders)

    def _step_lines(self, log: LogFile) -> Iterator[str]:
        name, previous = log.name, ""
        for line in scan(log, keep=self._is_step):
            self.lines += 1
            if not self._is_step(line.text):
                self.repeats.add(name, line)
                for key, value in stated_work(line.text):
                    self.work[key].setdefault(value, name)
            elif line.unfinished and _is_cut_off(line.text, previous):
                self.notes.append(f"The last line of {name} is cut off, and was left out.")
            else:
                previous = line.text
                yield line.text


def _is_cut_off(last: str, previous: str) -> bool:
    """Whether `last` stops short of the shape of the line before it, so that a number may lack digits."""

    def shape(text: str) -> str:
        return re.sub(r"\d", "0", re.sub(r"(?<![\d.])\d+", "0", re.sub(r"\s", "", text)))

    return shape(previous).startswith(shape(last)) and shape(previous) != shape(last)


def _check_one_job(path: object, parsed: dict[LogFile, Parsed], work: dict[str, dict[str, str]]) -> None:
    """Refuse logs that are of several launches, formats or kinds of work."""
    launches = {log.path.parent: None for log in parsed if log.path.parent.parent.name == "launches"}
    if len(launches) > 1:
        raise InputError(
            f"{path} holds {len(launches)} launches, and a reading is of one job. "
            f"Give one of them, such as {next(iter(launches))}."
        )
    formats = {str(each.format): log.name for log, each in parsed.items()}
    for name, values in {"format": formats, **work}.items():
        # One job may state two values, for a teacher and a student.
        if len(values) > 1 and (len(set(values.values())) > 1 or any(each.restarted for each in parsed.values())):
            found = " and ".join(f"{value} in {file}" for value, file in list(values.items())[:2])
            raise InputError(f"{path} holds more than one job: {name} is {found}. Give the logs of one job at a time.")


def _node_names(logs: Sequence[LogFile]) -> list[str]:
    """Name each log's node by the file without its ending, or by its whole path where that tells none apart."""
    names = [_NAMED_LIKE_A_LOG.sub("", Path(log.name).name) for log in logs]
    return names if len(set(names)) == len(names) else [log.name for log in logs]


def _steps_by_rank(parsed: dict[LogFile, Parsed]) -> Iterator[tuple[str, int]]:
    """Yield the name and the number of steps of each log or, where a launcher labelled its lines, of each rank."""
    for log, each in parsed.items():
        if len(each.labelled) > 1:
            yield from ((f"rank {rank} in {log.name}", count) for rank, count in each.labelled.items())
        elif each.steps:
            yield log.name, len(each.steps)


def _short_ranks(logged: dict[str, int]) -> Iterator[str]:
    if logged:
        short, full = min(logged, key=logged.__getitem__), max(logged, key=logged.__getitem__)
        if logged[short] < logged[full] - _MAX_STEPS_APART:
            yield f"Steps are missing: {short} has {logged[short]}, and {full} has {logged[full]}."


def _speed_notes(parsed: dict[LogFile, Parsed]) -> Iterator[str]:
    """Yield a note if the logs disagree about speed, as the nodes of one job step together."""
    costs = {log.name: typical for log, each in parsed.items() if (typical := median_of(map(cost, each.steps)))}
    if costs:
        fast, slow = min(costs, key=costs.__getitem__), max(costs, key=costs.__getitem__)
        if (excess := costs[slow] / costs[fast] - 1) > _MAX_NODE_DIFFERENCE:
            yield (
                f"Steps take {excess:.0%} longer in {slow} than in {fast}. They were read as nodes of one job, "
                "which has the slower one's speed; if they are different jobs, read each alone."
            )


def _why_unsteady(steps: Sequence[Step], summary: Summary, non_finite_step: int | None) -> str | None:
    if not steps:
        return None
    if non_finite_step is not None:
        return f"The loss is not finite at step {non_finite_step}, so the speed is not that of real training."
    if not summary.steady_steps:
        logged = "Only one step is logged" if len(steps) == 1 else f"{len(steps)} steps are logged"
        return f"{logged}, and none is left once warm-up and steps without a credible time are dropped."
    return None


def _rows_of(logs: Iterable[Parsed]) -> Iterator[Size]:
    """Yield the rows of all logs, in which the tables without a name are numbered on from one log to the next."""
    places: dict[tuple[int, str], int] = {}
    for index, log in enumerate(logs):
        for row in log.sizes:
            if row.operation and not row.operation.startswith("table "):
                yield row
            else:
                place = places.setdefault((index, row.operation), len(places) + 1)
                yield replace(row, operation=f"table {place}" if place > 1 else "")

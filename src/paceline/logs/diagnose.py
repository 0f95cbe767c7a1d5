"""Names the root cause of a failed job, and tells it from its echoes on healthy nodes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

from paceline.logs.files import LogFile, NotTextError, find_logs
from paceline.logs.repeats import Repeats, quote
from paceline.logs.rulebook import all_signs
from paceline.logs.signs import LogSigns, Occurrence, find_signs
from paceline.records.diagnosis import Diagnosis, LogLine
from paceline.records.errors import InputError

_EVIDENCE_LINES = 4
# A native error may run over a few lines, of which only a later one says what happened.
_MESSAGE_LINES = 4


class _Strength(IntEnum):
    """How well a sign explains a failure, strongest first."""

    CAUSE = auto()
    CRASH = auto()
    HINT_BEFORE_DEATH = auto()
    DEATH = auto()
    SYMPTOM = auto()
    SURVIVED_CAUSE = auto()
    HINT = auto()
    EXIT = auto()
    ECHO = auto()
    ODD = auto()


class _Explanation(NamedTuple):
    """A sign that may be the root cause, and the log that it is in."""

    strength: _Strength
    signs: LogSigns
    occurrence: Occurrence

    @property
    def order(self) -> tuple[int, int]:
        # Without a rule to rank them, the earliest line is the best guess.
        sign = self.occurrence.sign
        return self.strength, sign.rank if sign.rule else len(all_signs())


def diagnose(path: str | os.PathLike[str], *more_paths: str | os.PathLike[str]) -> Diagnosis:
    """Diagnose one job from its logs: files, folders, or `-` for standard input."""
    repeats = Repeats()
    logs = {log.path: log for each in (path, *more_paths) for log in find_logs(each)}
    job = []
    for log in logs.values():
        try:
            job.append(find_signs(log, repeats))
        except NotTextError:
            if not log.in_folder:
                raise
    if not any(signs.recognised for signs in job):
        names = ", ".join(LogFile(Path(each)).name for each in (path, *more_paths))
        empty = job and not any(signs.last for signs in job)
        raise InputError(
            f"{names} {'is empty' if empty else 'does not look like the output of a job'}. Looked for "
            "training steps, tracebacks, timestamped lines and the messages of JAX, XLA, NCCL, RCCL, GPU "
            "drivers, Slurm and container runtimes. Give the job's stdout and stderr."
        )
    return _diagnose_job(job, repeats.floods(), failed=False)


def diagnose_failure(logs: Mapping[Path, str]) -> Diagnosis:
    """Diagnose a launch that is known to have failed, given the host of each log."""
    repeats = Repeats()
    job = []
    for path, host in logs.items():
        with suppress(InputError):
            job.append(find_signs(LogFile(path), repeats, host=host))
    return _diagnose_job(job, repeats.floods(), failed=True)


def _diagnose_job(job: Sequence[LogSigns], repeats: tuple[LogLine, ...], *, failed: bool) -> Diagnosis:
    """Choose the strongest explanation in a job's logs. `failed` says that the job is known to have failed."""
    failed = failed or any(each.first("cause", "symptom", "echo", "death", "crash", "exit") for each in job)
    trained = any(signs.trained for signs in job)
    if not failed and (trained or not any(signs.ends_in_errors for signs in job)):
        meaning = "No sign of failure." if trained else "No sign of failure, nor any step."
        return Diagnosis(cause=None, meaning=meaning, repeats=repeats)
    explanations = (explanation for signs in job for explanation in _explanations(signs))
    best = min(explanations, key=lambda explanation: explanation.order, default=None)
    if best is None or best.occurrence.sign.rule is None:
        return _unknown_cause(job, best, repeats)
    rule = best.occurrence.sign.rule
    same = (each for each in best.signs.active.values() if each.sign.rule is rule)
    lines = [best.occurrence, *(each for each in same if each is not best.occurrence)]
    return Diagnosis(
        cause=rule.id,
        node=_node_at_fault(job, best),
        evidence=tuple(_quote(best.signs, each) for each in lines[:_EVIDENCE_LINES]),
        remedy=rule.remedy,
        meaning=rule.meaning,
        infrastructure=rule.infrastructure,
        repeats=repeats,
    )


def _explanations(signs: LogSigns) -> Iterator[_Explanation]:
    active = list(signs.active.values())
    for index, occurrence in enumerate(active):
        if strength := _strength(occurrence, active[:index], signs):
            yield _Explanation(strength, signs, occurrence)
    if not signs.first("cause", "symptom", "echo"):
        for occurrence in signs.survived.values():
            if occurrence.sign.kind == "cause":
                yield _Explanation(_Strength.SURVIVED_CAUSE, signs, occurrence)


def _strength(occurrence: Occurrence, earlier: Sequence[Occurrence], signs: LogSigns) -> _Strength | None:
    """Rate a sign, or return None if it merely follows from other lines of the same log."""
    kind, rule, number = occurrence.sign.kind, occurrence.sign.rule, occurrence.line.number
    symptom, waiting = signs.first("symptom"), signs.first("symptom", "echo")
    if kind == "cause":
        if rule and rule.id == "time-limit":
            return _Strength.HINT if symptom in earlier else _Strength.CAUSE
        signalled = any(each.sign.rule and each.sign.rule.scheduler for each in earlier)
        return _Strength.SYMPTOM if signalled else _Strength.CAUSE
    if kind in ("crash", "death", "exit") and waiting in earlier:
        return None
    if not rule and symptom and symptom.line.number <= number + _MESSAGE_LINES:
        # A time-out just after an exception is the process failing to leave, and no part of the message.
        timed_out = symptom.sign.rule and symptom.sign.rule.blames_absent
        if kind == "death" or (kind == "crash" and not timed_out):
            return None
    if kind == "hint" and not waiting and (death := signs.first("death")):
        return _Strength.HINT if death.sign.rule or death in earlier else _Strength.HINT_BEFORE_DEATH
    return _Strength[kind.upper()]


def _node_at_fault(job: Sequence[LogSigns], explanation: _Explanation) -> str | None:
    """The node that the lines name, or else the one that the others wait for, or the one that printed them."""
    sign, text = explanation.occurrence.sign, explanation.occurrence.line.text
    same = (each for each in explanation.signs.active.values() if sign.rule and each.sign.rule is sign.rule)
    for each in (explanation.occurrence, *same):
        if node := each.sign.search(each.line.text).groupdict().get("node"):
            return str(node)
    if "bystander" in sign.search(text).groupdict():
        return _silent_node(job, explanation.signs)
    if sign.kind == "echo" or (sign.rule and sign.rule.blames_absent):
        return _silent_node(job, explanation.signs) or explanation.signs.hosts.of(text)
    return explanation.signs.hosts.of(text)


def _silent_node(job: Sequence[LogSigns], reporter: LogSigns) -> str | None:
    """Among the reporter's peers, the one node that does not complain about the others."""
    folder = reporter.log.path.parent
    peers = (each for each in job if each.log.path.parent == folder and each is not reporter)
    # A job's stdout is no peer of its stderr.
    nodes = (each for each in peers if each.log.path.stem != reporter.log.path.stem)
    silent = {each.hosts.of() for each in nodes if not each.first("cause", "symptom", "echo")}
    return silent.pop() if len(silent) == 1 else None


def _quote(signs: LogSigns, occurrence: Occurrence) -> LogLine:
    around = occurrence.sign.search(occurrence.line.text).start()
    return quote(signs.log.name, occurrence.line, count=occurrence.times, around=around)


def _unknown_cause(job: Sequence[LogSigns], best: _Explanation | None, repeats: tuple[LogLine, ...]) -> Diagnosis:
    """Diagnose a failure that no rule explains, with the lines that say most about it."""
    if best:
        lines = {line.number: quote(best.signs.log.name, line) for line in best.signs.error_lines.values()}
        lines.pop(best.occurrence.line.number, None)
        evidence = [_quote(best.signs, best.occurrence), *lines.values()]
        if best.strength is _Strength.EXIT:
            evidence.sort(key=lambda line: line.line)
    else:
        evidence = [quote(each.log.name, each.last) for each in job if each.last][:_EVIDENCE_LINES]
    if best and best.occurrence.sign.kind == "echo":
        meaning = "A process lost its peers, and no log here says why."
        remedy = "Diagnose the logs of all nodes together, with the scheduler's output and dmesg."
    else:
        meaning = "The job failed, and no rule explains it."
        remedy = "Start from these lines. If they say too little, add the scheduler's output and dmesg."
    node = _node_at_fault(job, best) if best else None
    return Diagnosis(
        cause="unknown", node=node, evidence=tuple(evidence), meaning=meaning, remedy=remedy, repeats=repeats
    )

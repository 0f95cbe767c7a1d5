"""The gate's loop: run pairs until the answer is clear or the budget is spent."""

import time
from collections.abc import Sequence
from functools import cached_property
from itertools import count

from paceline.experiments.differences import find_differences
from paceline.experiments.judge import beyond_reach, judge
from paceline.experiments.measures import Pair, complete_pairs
from paceline.experiments.trouble import describe_failure, find_trouble, invalid, is_failure, losses
from paceline.history.database import History
from paceline.history.entries import platform_of, work_of
from paceline.history.noise import known_noise
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import NodeLost
from paceline.launch.turns import Pairs
from paceline.logs.diagnose import diagnose_failure
from paceline.records.base import ARMS, Say
from paceline.records.errors import PacelineError
from paceline.records.launch import Launch
from paceline.records.result import GateResult, LaunchNoise, Verdict
from paceline.reports import wording
from paceline.spec.units import format_duration
from paceline.stacks.swap import prove
from paceline.stats.decision import DEFAULT_LAUNCH_NOISE, ENOUGH_PAIRS, LOOKS, Rule
from paceline.stats.loss import first_non_finite


class Comparison:
    def __init__(self, launcher: Launcher, say: Say, earlier: Sequence[Launch] = ()) -> None:
        """Of `earlier` launches only whole pairs count: half of one would be paired across allocations."""
        self._launcher, self._say = launcher, say
        baseline, candidate = (launcher.plans[arm] for arm in ARMS)
        self._gate = baseline.spec.gate
        self._stacks = {arm: plan.stack for arm, plan in launcher.plans.items()}
        ours, theirs = baseline.workload.options, candidate.workload.options
        self._changed = {name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)}
        self._same_work = self._changed <= baseline.framework.neutral_options
        kept = complete_pairs(earlier)
        self._launches = [launch for pair in kept for launch in pair]
        self._notes: list[str] = []
        self._pair_seconds = [_seconds(pair) for pair in kept]
        self._first_attempt = max((launch.pair + 1 for launch in earlier), default=0)
        if kept:
            hosts = ", ".join(dict.fromkeys(each.host for launch in self._launches for each in launch.evidence))
            pairs = wording.count(len(kept), "pair")
            self._note(f"Resumed with {pairs} from {hosts}. Both launches of a pair had the same nodes.")

    def run(self) -> GateResult:
        started = time.monotonic()
        try:
            result = self._loop()
        except NodeLost as error:
            result = invalid("a node was lost", str(error)).model_copy(update={"resumable": True})
        by_cluster = result.verdict == Verdict.INVALID and result.diagnosis and result.diagnosis.infrastructure
        extras = {
            "resumable": result.resumable or bool(by_cluster),
            "tolerance": self._gate.tolerance,
            "seconds": time.monotonic() - started,
            "differences": find_differences(self._launcher.plans, self._launches),
            "notes": self._all_notes(result),
        }
        return result.model_copy(update=extras)

    def _loop(self) -> GateResult:
        pairs = Pairs(self._launcher, turns=self._gate.turns, note=self._note)
        # An earlier controller may have ended between its last pair and the verdict.
        if self._launches and (early := self._trouble() or self._settled(self._gate.max_pairs)):
            return early
        for attempt in count(self._first_attempt):
            done, started = len(self._pair_seconds), time.monotonic()
            # Whichever arm starts first tends to differ a little, so they change places.
            order = ARMS[::-1] if done % 2 or self._candidate_in_doubt() else ARMS
            for launches in pairs.run(attempt, order):
                self._launches += launches
                for launch in filter(is_failure, launches):
                    self._say(describe_failure(launch))
                if trouble := self._trouble():
                    return trouble
                if time.monotonic() > self._launcher.deadline:
                    break
            if completed := len(complete_pairs(self._launches)) > done:
                self._pair_seconds.append(time.monotonic() - started)
                done += 1
            room = self._room(done, must_retry=not completed)
            if room <= done:
                break
            if completed and (result := self._settled(room)):
                return result
        return self._last_look()

    def _settled(self, room: int) -> GateResult | None:
        result = self._judge(room)
        self._say(_progress_line(result))
        low, high = result.interval or (1, 1)
        open_gain = self._gate.settle_gain and result.verdict == Verdict.PASS and low <= 1 < high - self._gate.tolerance
        settled = result.verdict != Verdict.INCONCLUSIVE and not open_gain
        return result if settled and len(self._pair_seconds) in LOOKS else None

    def _room(self, done: int, *, must_retry: bool) -> int:
        """How many pairs the budget holds. A failed pair is tried again for as long as any time is left."""
        left = self._launcher.deadline - time.monotonic()
        if left <= 0 or must_retry:
            return done + (left > 0)
        return min(self._gate.max_pairs, done + int(left / self._next_pair_seconds()))

    def _next_pair_seconds(self) -> float:
        # The first pair alone compiles from nothing.
        later = self._pair_seconds[1:] or self._pair_seconds
        return sum(later) / len(later)

    def _judge(self, room: int) -> GateResult:
        pairs = complete_pairs(self._launches)
        known = self._known_noise if room < ENOUGH_PAIRS and self._gate.launch_noise is None else {}
        fallback = known.get(pairs[-1].baseline.took_turns, DEFAULT_LAUNCH_NOISE)
        rule = Rule(self._gate.tolerance, room, self._gate.launch_noise, fallback=fallback)
        return judge(pairs, rule, same_work=self._same_work)

    @cached_property
    def _known_noise(self) -> dict[bool, LaunchNoise]:
        plan, platform = self._launcher.plans["baseline"], platform_of(self._launcher.nodes.machines)
        try:
            return known_noise(History(), plan.workload.name, work_of(plan.spec), platform)
        except (PacelineError, OSError) as error:
            self._note(f"The history could not be read for its launch noise: {error}")
            return {}

    def _trouble(self) -> GateResult | None:
        trouble = find_trouble(self._launches, same_work=self._same_work, same_length=not self._changed)
        finished = [launch for launch in self._launches if not launch.failure]
        if not trouble and complete_pairs(finished) and (problems := prove(self._stacks, finished).problems):
            return invalid("the swap is not proven", *problems)
        if not trouble and self._first_attempt and (change := _changed_versions(finished)):
            return invalid("a stack changed while the run was interrupted", change)
        if trouble and not trouble.diagnosis:
            for launch in self._launches:
                if first_non_finite(losses(launch)) is not None:
                    logs = {self._launcher.folder.log(launch.name, e.rank, e.host): e.host for e in launch.evidence}
                    return trouble.model_copy(update={"diagnosis": diagnose_failure(logs)})
        return trouble

    def _candidate_in_doubt(self) -> Launch | None:
        """Its failed launch, if it has not run to its end since."""
        ended = [each for each in self._launches if each.arm == "candidate" and (is_failure(each) or not each.failure)]
        return ended[-1] if ended and ended[-1].failure else None

    def _last_look(self) -> GateResult:
        budget = format_duration(self._gate.budget)
        if (doubt := self._candidate_in_doubt()) and doubt.failure:
            return GateResult(
                verdict=Verdict.INCONCLUSIVE,
                headline="Inconclusive: the candidate failed once",
                reasons=(
                    describe_failure(doubt),
                    f"The budget of {budget} ended before it could be tried again.",
                ),
                diagnosis=doubt.failure.diagnosis,
            )
        if not self._pair_seconds:
            last = self._launches[-1]
            reached = f"step {last.steps[-1].step}" if last.steps else "no step"
            reason = f"The budget of {budget} ended with the {last.arm} at {reached}, before one pair had finished."
            remedy = f"Give it at least twice the time ({format_duration(2 * self._gate.budget)}), or fewer steps."
            return GateResult(
                verdict=Verdict.INCONCLUSIVE,
                headline="Inconclusive: nothing was measured",
                reasons=(reason, remedy),
            )
        result = self._judge(room=len(self._pair_seconds))
        self._say(_progress_line(result))
        if not result.more_pairs:
            return result
        more = result.more_pairs * self._next_pair_seconds()
        total = format_duration(sum(self._pair_seconds) + more + self._next_pair_seconds())
        advice = (
            f"About {format_duration(more)} more would settle it, which is a budget of {total}.{beyond_reach(result)}"
        )
        return result.model_copy(update={"more_seconds": more, "reasons": (*result.reasons, advice)})

    def _note(self, sentence: str) -> None:
        self._notes.append(sentence)
        self._say(sentence)

    def _all_notes(self, result: GateResult) -> tuple[str, ...]:
        finished = [launch for launch in self._launches if not launch.failure]
        notes = [*prove(self._stacks, finished).statements, *self._notes]
        notes += [note for stack in self._stacks.values() for note in stack.notes]
        if not self._same_work:
            names = ", ".join(sorted(self._changed))
            notes.append(
                f"The arms do different work ({names}), so tokens/s is compared and the loss need only be sane."
            )
        failures = [describe_failure(launch) for launch in self._launches if is_failure(launch)]
        notes += [failure for failure in failures if failure not in result.reasons]
        return tuple(dict.fromkeys(notes))


def _progress_line(result: GateResult) -> str:
    if result.ratio is None:
        return result.headline
    interval = f" ({wording.interval(result.interval)})" if result.interval else ""
    return f"After {wording.count(result.pairs, 'pair')}: ratio {result.ratio:.3f}{interval}"


def _seconds(pair: Pair) -> float:
    walls = [launch.wall_seconds for launch in pair]
    return max(walls) if pair.baseline.took_turns else sum(walls)


def _changed_versions(launches: Sequence[Launch]) -> str | None:
    first: dict[tuple[str, str], str] = {}
    for launch in launches:
        for name, version in launch.evidence[0].versions.items():
            if (before := first.setdefault((launch.arm, name), version)) != version:
                return f"The {launch.arm} had {name} {before}, and has {version} in {launch.name}. Start a new run."
    return None

"""One stay on the nodes of points that differ only in their candidate. Those in doubt run, the least tried first."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_high

from paceline.clusters.base import Lease
from paceline.experiments.explain import add_findings
from paceline.experiments.gate_loop import GateLoop
from paceline.experiments.leased.launchers import check_nodes, open_nodes, plan_on_nodes, sending_seconds
from paceline.experiments.leased.replacing import Replacer
from paceline.experiments.leased.workload import SetupOnce, result_of_error, self_comparison_on_nodes, with_node_health
from paceline.experiments.matrix.sharing import run_round, share_baseline
from paceline.experiments.prepare import PreparedWorkload
from paceline.launch.fleet.preflight import check_node_speeds
from paceline.launch.launcher import Launcher
from paceline.launch.nodes import BadNodes, NodeLost
from paceline.launch.rounds import RoundRunner
from paceline.records.errors import PacelineError
from paceline.records.progress import QUIET, Progress
from paceline.records.result import GateResult, RunResult, Verdict
from paceline.stacks.swap import watched_libraries
from paceline.stats.decision import ENOUGH_PAIRS
from paceline.store.folder import RunFolder

Publish = Callable[[PreparedWorkload, GateResult | RunResult], None]


@dataclass(eq=False)
class _Point:
    workload: PreparedWorkload
    # None until it is first to be launched in this visit.
    loop: GateLoop | None = None
    # How many pairs have been tried, in earlier visits too.
    attempts: int = 0
    # Whether its pairs have a baseline of their own, as something went wrong in a round.
    alone: bool = False
    # Whether its candidate has been launched in this visit, and so has a warm compile cache.
    warm: bool = False
    held_up_others: bool = False

    @property
    def place_in_line(self) -> int:
        """The least tried comes first, but one that has kept the others waiting lets them have some pairs."""
        return self.attempts + (ENOUGH_PAIRS if self.held_up_others else 0)


class Visit:
    """Runs a group's points until all are decided, or it is time for the other groups."""

    # These are known once `run` has the nodes. The points' launchers are all beside the root.
    _lease: Lease
    _work: Path
    _root: Launcher
    _pause_at: float

    def __init__(
        self,
        points: Sequence[PreparedWorkload],
        setup_once: SetupOnce,
        *,
        progress: Progress,
        replacer: Replacer,
        publish: Publish,
    ) -> None:
        self._open = [_Point(each, attempts=len(each.folder.started("candidate"))) for each in points]
        self._setup_once, self._progress, self._replacer, self._publish = setup_once, progress, replacer, publish
        # A shared launch must report the libraries that any of its candidates swaps.
        self._libraries = {each for point in points for each in watched_libraries(point.stacks)}
        # Those whose verdict is still to be explained.
        self._unexplained: list[tuple[_Point, GateResult]] = []
        self._checked: list[object] = []
        self._steps: int | None = None
        self._rounds = 0
        # Of the latest round that nothing held up.
        self._round_seconds = 0.0
        self.so_far: dict[RunFolder, GateResult] = {}
        self.next_needs = self.sending_seconds = 0.0

    @property
    def undecided(self) -> list[PreparedWorkload]:
        return [point.workload for point in self._open]

    def run(self, lease: Lease, *, pause_at: float, deadline: float) -> None:
        """Begin rounds until `pause_at`, but at least one. Launches are ended at `deadline`."""
        began, first = time.monotonic(), self._open[0].workload
        self._lease, self._pause_at = lease, pause_at
        try:
            with open_nodes(first, lease, self._progress.say) as (nodes, work):
                self._work = work
                launched = max(point.workload.folder.launch_count() for point in self._open)
                self._root = Launcher(
                    nodes,
                    {},
                    first.folder,
                    work=work,
                    gate=first.spec.gate,
                    deadline=deadline,
                    status=self._progress.status,
                    launched=launched,
                )
                self._run_rounds()
                self._explain()
        finally:
            for point, result in self._unexplained:
                self._finish(point, result)
        had_too_little = not self._round_seconds and (self.so_far or time.monotonic() >= self._root.deadline)
        self.next_needs = 2 * (time.monotonic() - began) if had_too_little else self._round_seconds
        for point in self._open:
            if point.loop and point.loop.launches and point.workload.folder not in self.so_far:
                result = point.loop.with_context(point.loop.final_verdict())
                self.so_far[point.workload.folder] = with_node_health(result, point.workload.folder)

    def give_up(self, error: Exception) -> list[PreparedWorkload]:
        """Deal with an error that ended the visit. Returns the points to try one by one, as any may have caused it."""
        result = result_of_error("gate", error, self._replacer)
        if len(self._open) > 1 and not isinstance(error, NodeLost):
            self._progress.say(f"{result.reasons[0]} The points go on one by one.")
            return self.undecided
        for point in self._open:
            own = point.loop.with_context(result) if point.loop and isinstance(result, GateResult) else result
            self._publish(point.workload, own)
        return []

    def _run_rounds(self) -> None:
        rounds = None
        while self._has_time():
            line = self._in_line()
            if not (lead := next(line, None)):
                return
            assert lead.loop
            plans = lead.loop.launcher.plans
            rounds = rounds or RoundRunner(
                turns=plans["baseline"].spec.gate.turns, hooked=plans["baseline"].hooked, note=self._note_all
            )
            if lead.workload.folder in self.so_far:  # Its surveys ran out of time.
                return
            self._run_once([lead, *self._partners(lead, line, rounds.most_candidates - 1)], rounds)

    def _has_time(self) -> bool:
        now = time.monotonic()
        return now + self._round_seconds < self._pause_at if self._rounds else now < self._root.deadline

    def _in_line(self) -> Iterator[_Point]:
        """Yield the points that are in doubt, each ready to be launched."""
        for point in sorted(self._open, key=lambda each: each.place_in_line):
            if not point.loop:
                self._begin(point)
            if point.loop and point in self._open:
                point.loop.use_steps(self._chosen_steps() if point.loop.pairs else None)
                yield point

    def _chosen_steps(self) -> int:
        """Choose one length for the later launches of all points, so that they can go on sharing a baseline."""
        if self._steps is None:
            loops = [point.loop for point in self._open if point.loop and point.loop.pairs]
            self._steps = median_high(loop.wanted_steps() or 0 for loop in loops)
        return self._steps

    def _partners(self, lead: _Point, line: Iterator[_Point], most: int) -> list[_Point]:
        partners: list[_Point] = []
        while not lead.alone and len(partners) < most and (point := next(line, None)):
            assert lead.loop and point.loop
            # Start-up and memory depend on the compile cache, so both arms' must be cold or both warm.
            if (
                not point.alone
                and point.warm == lead.warm
                and share_baseline(lead.loop.launcher.plans, point.loop.launcher.plans)
            ):
                partners.append(point)
        return partners

    def _run_once(self, points: Sequence[_Point], rounds: RoundRunner) -> None:
        """Give each of these points one more pair, and judge it."""
        loops = [point.loop for point in points if point.loop]
        began, before = time.monotonic(), [loop.pairs for loop in loops]
        outcomes = run_round(loops, rounds)
        seconds = time.monotonic() - began
        self._rounds += 1
        if sum(loop.pairs for loop in loops) > sum(before) and not any(each.held_up_others for each in outcomes):
            self._round_seconds = seconds
        # A budget that is too short for the pairs' own spread to tell makes the rule assume a launch noise.
        more = int(
            (self._pause_at - time.monotonic())
            / ((self._round_seconds or seconds) * max(1, len(self._open) / len(points)))
        )
        for point, loop, pairs, outcome in zip(points, loops, before, outcomes, strict=True):
            point.attempts += outcome.launched
            point.warm |= outcome.launched
            point.alone |= outcome.must_run_alone
            point.held_up_others |= outcome.held_up_others
            # The last look is only taken when it is known that no more time will come.
            if result := outcome.result or (loop.look(max(1, more)) if loop.pairs > pairs else None):
                self._decide(point, result)

    def _begin(self, point: _Point) -> None:
        """Plan a point's arms, and judge the pairs that it has already."""
        try:
            launcher = self._launcher_of(point.workload)
        except (PacelineError, OSError) as error:
            if isinstance(error, NodeLost) and not isinstance(error, BadNodes):
                raise
            if not self._rounds and not any(each.loop for each in self._open):
                self._setup_once.forget()
                self._checked.clear()
            result = result_of_error("gate", error, self._replacer)
            self._open.remove(point)
            self._publish(point.workload, result)
            return
        folder = point.workload.folder

        def say(line: str) -> None:
            self._progress.say(f"{folder.path.name}: {line}")

        point.loop = loop = GateLoop(launcher, say, folder.load().launches, self._replacer.replace_slow)
        point.alone = bool(loop.unconfirmed_failure())
        if not (verdict := self_comparison_on_nodes(launcher) or loop.begin()):
            return
        if verdict.verdict == Verdict.INCONCLUSIVE and not loop.pairs:
            self.so_far[folder] = loop.with_context(verdict)
        else:
            self._decide(point, verdict)

    def _launcher_of(self, workload: PreparedWorkload) -> Launcher:
        began, nodes, is_first = time.monotonic(), self._root.nodes, not self._checked
        say, candidate = self._progress.say if is_first else QUIET.say, workload.spec.candidate
        needs = candidate.image, candidate.python, candidate.packages, candidate.mounts, candidate.libraries
        workload = self._setup_once(workload)
        check_nodes(workload, nodes, self._work, say, again=needs in self._checked)
        self._checked.append(needs)
        plans = plan_on_nodes(workload, nodes, self._lease, say)
        extra = sending_seconds(workload, nodes, since=began)
        self.sending_seconds += extra
        self._pause_at += extra
        self._root.deadline += extra
        libraries = self._libraries.union(plans["baseline"].libraries)
        suffix = f"-{len(self._checked)}"
        plans = {
            "baseline": replace(plans["baseline"], cache_suffix=suffix, libraries=tuple(sorted(libraries))),
            "candidate": replace(plans["candidate"], cache_suffix=suffix),
        }
        launcher = self._root.beside(plans, workload.folder)
        for loop in (point.loop for point in self._open if point.loop):
            loop.launcher.deadline = self._root.deadline
        if is_first:
            check_node_speeds(launcher, say)
        return launcher

    def _decide(self, point: _Point, result: GateResult) -> None:
        assert point.loop
        result = point.loop.with_context(result)
        self._open.remove(point)
        if result.ratio and (result.verdict == Verdict.REGRESSION or any(cost.grew for cost in result.costs)):
            self._unexplained.append((point, result))
        else:
            self._finish(point, result)

    def _explain(self) -> None:
        """Say why points are slower, in what their group's share has left once the doubts are settled."""
        while self._unexplained:
            point, result = self._unexplained[0]
            assert point.loop
            point.loop.launcher.deadline = min(self._pause_at, self._root.deadline)
            explained = add_findings(point.loop.launcher, result, self._progress.say)
            del self._unexplained[0]
            self._finish(point, explained)

    def _finish(self, point: _Point, result: GateResult) -> None:
        self._publish(point.workload, with_node_health(result, point.workload.folder))

    def _note_all(self, sentence: str) -> None:
        self._progress.say(sentence)
        for point in self._open:
            if point.loop:
                point.loop.note(sentence, quietly=True)

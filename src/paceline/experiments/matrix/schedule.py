"""Shares a lease's time among the groups of a matrix's points, and comes back to those that are still in doubt."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.clusters.base import Lease
from paceline.experiments.gate_loop import not_reached
from paceline.experiments.leased.replacing import Replacer
from paceline.experiments.leased.workload import SetupOnce, result_of_error, run_workload
from paceline.experiments.matrix.visit import Publish, Visit
from paceline.experiments.prepare import PreparedWorkload
from paceline.records.progress import Progress
from paceline.records.result import GateResult, RunResult
from paceline.spec.matrix import sharing_groups
from paceline.store.folder import RunFolder


@dataclass
class _Group:
    """Undecided points that can share their baseline."""

    points: list[PreparedWorkload]
    # The least time in which another visit would get further.
    needs: float = 0


def run_gates(
    points: Sequence[PreparedWorkload],
    lease: Lease,
    *,
    ends: float,
    progress: Progress,
    replacer: Replacer,
    publish: Publish,
) -> None:
    """Gate these points until `ends` on the monotonic clock, and publish each one's result.

    A group's share of the time left is that of its points among all undecided ones.
    """
    queue = deque(_Group([points[index] for index in group]) for group in sharing_groups([p.spec for p in points]))
    setup_once = SetupOnce()
    # What the pairs so far would give at a last look. It counts only for a point that gets no more time.
    so_far: dict[RunFolder, GateResult] = {}
    while queue:
        group, now = queue.popleft(), time.monotonic()
        left = ends - now
        if left <= group.needs:
            for point in group.points:
                known = so_far.get(point.folder) or point.folder.earlier_result()
                publish(point, known or not_reached(point.folder, point.spec.gate.budget))
            continue
        share = left * len(group.points) / sum(len(each.points) for each in (group, *queue))
        first = group.points[0]
        if first.spec.workload.framework == "pytest":
            publish(first, _run_tests(setup_once(first), lease, share, progress, replacer))
            continue
        # A round that has begun may outlast the share, as equal shares could be too short for any to finish.
        deadline = now + min(left, max(share, left / 2, 2 * group.needs))
        visit = Visit(group.points, setup_once, progress=progress, replacer=replacer, publish=publish)
        try:
            visit.run(lease, pause_at=now + share, deadline=deadline)
        except Exception as error:  # noqa: BLE001 - one broken point hides no other.
            for point in visit.give_up(error):
                # What it was launched for since may speak against that.
                so_far.pop(point.folder, None)
                queue.append(_Group([point]))
            continue
        # The time that building and sending took is given back, as it is to a single gate.
        ends += visit.sending_seconds if lease.deadline == math.inf else 0
        so_far |= visit.so_far
        if visit.undecided:
            queue.append(_Group(visit.undecided, visit.next_needs))


def _run_tests(
    point: PreparedWorkload, lease: Lease, seconds: float, progress: Progress, replacer: Replacer
) -> GateResult | RunResult:
    try:
        return run_workload(point, "gate", lease, seconds, progress, replacer)
    except Exception as error:  # noqa: BLE001 - one broken point hides no other.
        return result_of_error("gate", error, replacer)

"""Launches the probe on leased nodes, in the baseline's stack, and reads its samples."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from paceline.frameworks.nodes.probe import FRAMEWORK, read_reports
from paceline.launch.fleet.failures import ProbeFailed, explain_failure
from paceline.launch.fleet.readings import DeviceFigure, ProbeRequest, Readings
from paceline.launch.launcher import Launcher
from paceline.launch.live import LiveLaunch
from paceline.launch.preflight.checker import NodeChecker
from paceline.records.base import Say
from paceline.records.launch import Failure
from paceline.spec.gpus import chooses_cpu
from paceline.spec.model import Gate, Spec
from paceline.spec.workload import Workload

Group = TypeVar("Group", bound=Sequence[int])

# The longest waits for a report, at the start and later. After 300 s and 100 s, JAX would end the healthy ranks.
_START_SECONDS, _HANG_SECONDS = 240, 90


def probe_spec(spec: Spec) -> Spec:
    """Return a spec that runs the probe with this one's cluster and baseline stack, and its workload's settings."""
    own = spec.workload_of("baseline")
    env = {"JAX_PLATFORMS": "cpu"} | own.env if chooses_cpu({}, own.options) else own.env
    kept = {"xla_flags": own.xla_flags, "gpus": own.gpus, "gpu": own.gpu, "limits": own.limits}
    baseline = spec.baseline.model_copy(update={"ref": None, "command": (), "options": {}})
    changes = {
        "workload": Workload(name=FRAMEWORK.name, framework=FRAMEWORK.name, env=env).model_copy(update=kept),
        "baseline": baseline,
        "candidate": baseline,
        "cluster": spec.cluster.model_copy(update={"check_speed": False}),
        "gate": Gate(**spec.gate.model_dump(include={"budget", "start_timeout", "hang_timeout"}, exclude_none=True)),
        "notify": (),
        "history": False,
        "point": None,
    }
    return spec.model_copy(update=changes)


class NodeProbe:
    """Makes each request a launch of a launcher whose baseline has a `probe_spec`. Raises ProbeFailed."""

    def __init__(self, launcher: Launcher, status: Say = lambda line: None) -> None:
        self._launcher, self._status = launcher, status
        self._plan, nodes = launcher.plans["baseline"], launcher.nodes
        self.hosts = [machine.host for machine in nodes.machines]
        # Containers and network namespaces have names of their own, but the kernel's id is their machine's.
        ids = NodeChecker(nodes, self._plan.spec).run(None, ["cat", "/proc/sys/kernel/random/boot_id"], seconds=15)
        self._machines = [(node in ids and ids[node]["output"].strip()) or node for node in range(len(self.hosts))]
        self.shares_machines = len(set(self._machines)) < len(self.hosts)
        # Why its launches may not have had the stack that was asked for.
        self.problems: list[str] = []

    def __call__(self, request: ProbeRequest) -> Readings | None:
        plan, launcher = self._plan, self._launcher
        if time.monotonic() > launcher.deadline:
            return None
        on_gpus = bool(launcher.nodes.machines[0].gpus) and not self._is_meant_for_cpu()
        tasks = plan_tasks(request, self._machines, plan.spec.cluster.processes, on_gpus=on_gpus)
        workload = plan.workload.model_copy(update={"options": {"tasks": tasks}})
        launcher.plans = {"baseline": replace(plan, workload=workload)}
        live = launcher.start("baseline", 0)
        self._wait(live, turns=len(tasks[0]))
        launch = launcher.finish(live)
        if launch.failure and launch.failure.kind == "stopped":
            return None
        if launch.failure:
            raise explain_failure(live, launch.failure, launcher.nodes.lost)
        self._check_devices(live)
        self.problems += [problem for problem in launch.problems if problem not in self.problems]
        return _readings(live)

    def _is_meant_for_cpu(self) -> bool:
        return chooses_cpu(self._plan.env, self._plan.spec.workload.options)

    def _wait(self, live: LiveLaunch, *, turns: int) -> None:
        """Wait for a launch's end, and fail it if no rank reports anything for too long."""
        gate = self._plan.spec.gate
        reports, changed, next_look = 0, time.monotonic(), 0.0

        def is_over() -> bool:
            nonlocal reports, changed, next_look
            if (now := time.monotonic()) < next_look or live.failure:
                return not live.alive
            next_look, counts = now + 0.25, [len(rank.line_times) for rank in live.ranks]
            if sum(counts) > reports:
                reports, changed = sum(counts), now
                turn = max((each.get("turn", 0) for each in read_reports(live.ranks[0].lines)), default=0)
                self._status(f"Measuring: {max(0, turn)} of {turns} turns")
            # A rank's first report is that it has imported JAX, and its second that it has its devices.
            limit = gate.hang_timeout or _HANG_SECONDS if min(counts) > 1 else gate.start_timeout or _START_SECONDS
            if now - changed > limit:
                live.stuck = [rank for rank in live.ranks if rank.running]
                live.fail(Failure(kind="hang", detail=f"no progress for {now - changed:.0f} s"))
            return not live.alive

        self._launcher.wait(is_over)

    def _check_devices(self, live: LiveLaunch) -> None:
        """Refuse figures that are incomplete, or that are of the CPU of a node with GPUs."""
        for rank in live.ranks:
            reports = list(read_reports(rank.lines))
            if not any("platform" in each for each in reports):
                raise ProbeFailed(f"The probe's {rank.name} reported nothing. See {rank.slot.log}.")
            on_cpu = any(each.get("platform") == "cpu" for each in reports)
            if on_cpu and rank.slot.machine.gpus and not self._is_meant_for_cpu():
                remedy = "Install JAX's plugin for the GPU, or set JAX_PLATFORMS=cpu if the CPU is meant."
                raise ProbeFailed(f"The probe fell back to the CPU, in {rank.name}. {remedy}")


def plan_tasks(
    request: ProbeRequest, machines: Sequence[Hashable], processes: int, *, on_gpus: bool
) -> list[list[Any]]:
    """Return each rank's task in each turn. Nodes of one machine never work in the same turn, unless as a pair."""
    nodes, turns = range(len(machines)), list[dict[int, Any]]()
    # The processes of a node work together on its GPUs, and one after the other on its CPU.
    shifts = [range(processes)] if on_gpus else [[process] for process in range(processes)]
    for _ in range(request.passes):
        for alone in _in_turns([(node,) for node in nodes], machines) if request.devices else ():
            turns += ({node * processes + each: "devices" for (node,) in alone for each in shift} for shift in shifts)
        for pairs in request.rounds:
            for together in _in_turns(pairs, machines):
                ranks = [(a * processes + each, b * processes + each) for a, b in together for each in range(processes)]
                turns.append({own: other for pair in ranks for own, other in (pair, pair[::-1])})
    return [[turn.get(rank) for turn in turns] for rank in range(len(machines) * processes)]


def _in_turns(groups: Sequence[Group], machines: Sequence[Hashable]) -> Iterator[list[Group]]:
    """Split groups of nodes into turns in which no two groups share a machine."""
    turns: dict[int, list[Group]] = defaultdict(list)
    busy_until: Counter[Hashable] = Counter()
    for group in groups:
        turn = max(busy_until[machines[node]] for node in group)
        turns[turn].append(group)
        for node in group:
            busy_until[machines[node]] = turn + 1
    yield from turns.values()


def _readings(live: LiveLaunch) -> Readings:
    processes, readings = live.plan.spec.cluster.processes, Readings()
    by_rank: dict[tuple[int, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rank in live.ranks:
        node = rank.slot.rank // processes
        for report in read_reports(rank.lines):
            if "kind" in report:
                setup = report["kind"], len(rank.slot.machine.gpus), processes, report["software"]
                readings.kinds[node] = report["kind"]
                readings.setups[node] = hashlib.sha256(repr(setup).encode()).hexdigest()[:12]
            elif "speeds" in report:
                for name, speed in report["speeds"].items():
                    readings.devices.setdefault(DeviceFigure(node, report["device"], name), []).append(speed)
            elif report.get("partner", -1) > rank.slot.rank:
                by_rank[node, report["partner"] // processes][rank.slot.rank].append(report["speed"])
    for pair, samples in by_rank.items():
        # Training goes at the pace of a node's slowest process.
        readings.links[pair] = [processes * min(together) for together in zip(*samples.values(), strict=False)]
    return readings

"""What each rank of a launch runs, and with which environment. Nothing here starts anything."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.agent.protocol import RankPlan
from paceline.agent.tree import MARKER
from paceline.containers import contain
from paceline.frameworks.base import Framework, LogFormat, Placement
from paceline.frameworks.registry import log_formats
from paceline.records.base import Arm
from paceline.records.evidence import Node
from paceline.records.stack import PreparedStack
from paceline.spec.model import Spec
from paceline.spec.workload import Workload
from paceline.stacks.settings import environment


@dataclass(frozen=True)
class ArmPlan:
    """What all launches of one arm share."""

    arm: Arm
    spec: Spec
    framework: Framework
    workload: Workload
    stack: PreparedStack
    # Patterns for the names of libraries whose mapping must be reported.
    libraries: tuple[str, ...] = ()

    @property
    def formats(self) -> tuple[LogFormat, ...]:
        return self.framework.formats or log_formats()

    @property
    def hooked(self) -> bool:
        return self.framework.hook or self.workload.hook

    @property
    def env(self) -> dict[str, str]:
        """What its processes are meant to have, besides the rank variables."""
        merged = {**self.stack.inherited, **environment(self.stack)}
        return {name: value for name, value in merged.items() if value is not None}


@dataclass(frozen=True)
class Seat:
    """Where one rank of one launch runs."""

    launch: str
    rank: int
    machine: Node
    agent_folder: Path
    work: Path
    log: Path
    coordinator_host: str
    coordinator_port: int
    # This process's place among those that share its machine's GPUs, and their number.
    share: tuple[int, int] = (0, 1)

    @property
    def trace(self) -> Path:
        return self.work / self.launch / f"trace-{self.rank}"


def placement(plan: ArmPlan, seat: Seat) -> Placement:
    return Placement(
        python=plan.stack.python,
        cluster=plan.spec.cluster,
        gpus=seat.machine.gpus,
        rank=seat.rank,
        coordinator_host=seat.coordinator_host,
        coordinator_port=seat.coordinator_port,
        output=seat.work / seat.launch,
        # Shared by the nodes: only rank 0 writes it, and ranks that disagree about a hit can deadlock.
        compile_cache=seat.work / f"{plan.arm}-cache",
    )


def plan_rank(plan: ArmPlan, seat: Seat, *, steps: int | None, trace: int = 0) -> RankPlan:
    """`steps` is how many to run before parking, or None never to park. `trace` is how many to trace."""
    assert plan.framework.invoke
    place = placement(plan, seat)
    invocation = plan.framework.invoke(plan.workload, place)
    stack = plan.spec.stack(plan.arm)
    marker = seat.agent_folder / f"{seat.launch}-{seat.rank}.json"
    env: dict[str, str | None] = {
        **_rank_variables(plan, seat, place),
        **invocation.env,
        **environment(plan.stack),
    }
    carried = ["hook", "lib"] if plan.framework.carried else ["hook"]
    own_path = env.get("PYTHONPATH", plan.stack.inherited.get("PYTHONPATH"))
    env["PYTHONPATH"] = ":".join(filter(None, [*(str(seat.agent_folder / name) for name in carried), own_path]))
    env[MARKER] = str(marker)
    argv, cleanup = list(invocation.argv), []
    limits = {str(name): value for name, value in plan.workload.limits.items()}
    if plan.stack.image:
        contained = contain(
            plan.stack.image,
            argv,
            env=env,
            secrets=stack.secrets,
            mounts=[*map(str, (plan.spec.folder, seat.agent_folder, seat.work)), *stack.mounts],
            workdir=plan.spec.folder,
            gpus=seat.machine.gpus,
            name=f"{seat.agent_folder.name}-{seat.launch}-{seat.rank}",
            limits=limits,
        )
        argv, env, cleanup = list(contained.argv), dict(contained.env), list(contained.cleanup)
    return RankPlan(
        launch=seat.launch,
        rank=seat.rank,
        host=seat.machine.host,
        argv=argv,
        env=env,
        cwd=str(plan.spec.folder),
        log=str(seat.log),
        marker=str(marker),
        cleanup=cleanup,
        limits=limits,
        secrets=[*plan.spec.baseline.secrets, *plan.spec.candidate.secrets],
        patterns=[log_format.pattern for log_format in plan.formats],
        env_names=[setting.name for setting in plan.stack.settings if setting.kind == "env"],
        libraries=list(plan.libraries),
        timed=plan.hooked,
        steps=steps,
        trace=(str(seat.trace), trace) if trace else None,
    )


def _rank_variables(plan: ArmPlan, seat: Seat, place: Placement) -> Mapping[str, str]:
    cluster = plan.spec.cluster
    node, local_rank = divmod(seat.rank, cluster.processes)
    variables = {
        "RANK": seat.rank,
        "WORLD_SIZE": cluster.ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": cluster.processes,
        "NODE_RANK": node,
        "NNODES": cluster.nodes,
        "MASTER_ADDR": seat.coordinator_host,
        "MASTER_PORT": seat.coordinator_port,
        "JAX_COORDINATOR_ADDRESS": f"{seat.coordinator_host}:{seat.coordinator_port}",
        "JAX_NUM_PROCESSES": cluster.ranks,
        "JAX_PROCESS_ID": seat.rank,
        "JAX_COMPILATION_CACHE_DIR": place.compile_cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        # Steps held back in a buffer would look like a hang.
        "PYTHONUNBUFFERED": 1,
    }
    index, sharers = seat.share
    if sharers > 1 and (each := len(seat.machine.gpus) // sharers):
        variables["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(index * each, (index + 1) * each)))
    return {name: str(value) for name, value in variables.items()}

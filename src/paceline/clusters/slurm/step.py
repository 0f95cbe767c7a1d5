"""One srun that holds an agent on each node."""

import json
import os
import re
import shutil
import subprocess
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from paceline.agent.protocol import AgentError, Command, Event
from paceline.clusters.base import Allocation, Lease
from paceline.clusters.slurm import relay
from paceline.clusters.slurm.gres import gres_options

_FRAME = re.compile(rb"@(\d+) (.) (.*)\n")
_LOSS = re.compile(r"srun: error: (?:Node failure on (\S+)|(\S+): tasks? [\d,-]+: )")
# srun takes options from these, which sbatch and salloc set from the job's own. They would change the streams or the
# number of tasks, or leave the agent with one task's share of the node.
_UNWANTED = (
    *("SLURM_LABELIO", "SLURM_UNBUFFEREDIO", "SLURM_STD", "SRUN_INPUT", "SRUN_OUTPUT", "SRUN_ERROR", "SLURM_DEBUG"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_DISTRIBUTION", "SLURM_EXACT", "SLURM_EXCLUSIVE"),
    *("SLURM_CPUS_PER_", "SRUN_CPUS_PER_", "SLURM_CPU_BIND", "SLURM_HINT", "SLURM_THREADS", "SLURM_MEM_"),
    *("SLURM_GPUS", "SLURM_GPU_BIND", "SLURM_GRES", "SLURM_STEP_GRES", "SLURM_TRES_"),
)
# How long the first agent has to clean up, and each other after the one before.
_FIRST_SECONDS, _NEXT_SECONDS = 60, 15


class _JobStep:
    """The agents of all nodes, reached through the streams of one srun."""

    def __init__(self, hosts: tuple[str, ...], argv: list[str]) -> None:
        self._hosts = hosts
        self._events: SimpleQueue[Event] = SimpleQueue()
        self._commands: SimpleQueue[bytes] = SimpleQueue()
        self._stderr_tail: deque[str] = deque(maxlen=3)
        self._gone: set[int] = set()
        env = {name: value for name, value in os.environ.items() if not name.startswith(_UNWANTED)}
        # In a session of its own, so that Ctrl-C reaches only the controller, which then ends things in order.
        pipe = subprocess.PIPE
        self._srun = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True)
        for task in (self._write, self._read, self._watch_stderr):
            threading.Thread(target=task, daemon=True).start()

    def send(self, node: int, command: Command) -> None:
        self._commands.put(relay.pack(node, json.dumps(command).encode()))

    def receive(self, timeout: float) -> Event | None:
        try:
            return self._events.get(timeout=timeout)
        except Empty:
            return None

    def diagnose(self, node: int) -> None:
        """Slurm's own words come with the loss of a node."""

    def image_id(self) -> None:
        """The agents run outside any image."""

    def close(self) -> None:
        """End the agents by ending their input, which stopping srun would not do, and then srun."""
        self._commands.put(b"")
        gone, deadline = len(self._gone), time.monotonic() + (_NEXT_SECONDS if self._gone else _FIRST_SECONDS)
        while self._srun.poll() is None and time.monotonic() < deadline and gone < len(self._hosts):
            time.sleep(0.02)
            if len(self._gone) > gone:
                gone, deadline = len(self._gone), time.monotonic() + _NEXT_SECONDS
        for end in (self._srun.terminate, self._srun.kill):
            try:
                self._srun.wait(1)
            except subprocess.TimeoutExpired:
                end()
        self._srun.wait()

    def _write(self) -> None:
        """Feed srun its input. This has a thread of its own, because a silent node stops srun from reading."""
        assert self._srun.stdin
        with suppress(BrokenPipeError), self._srun.stdin as stdin:
            while line := self._commands.get():
                stdin.write(line)
                stdin.flush()

    def _read(self) -> None:
        assert self._srun.stdout
        parts: defaultdict[int, list[bytes]] = defaultdict(list)
        with self._srun.stdout as lines:
            # A site's prolog may print too.
            for frame in filter(None, map(_FRAME.fullmatch, lines)):
                node, kind, text = int(frame[1]), frame[2], frame[3]
                if kind == relay.EXIT:
                    self._lose(node, f"its agent ended with {text.decode()}")
                    continue
                parts[node].append(text)
                if kind == relay.LAST:
                    self._events.put(json.loads(b"".join(parts.pop(node))))

    def _watch_stderr(self) -> None:
        """Report the nodes that srun says it has lost: only it can speak for a node that died."""
        assert self._srun.stderr
        with self._srun.stderr as lines:
            for line in lines:
                self._stderr_tail.append(remark := line.decode(errors="replace").strip())
                if loss := _LOSS.match(remark):
                    host = loss[1] or loss[2]
                    self._lose(self._hosts.index(host) if host in self._hosts else 0, "Slurm ended its agent")
        self._lose(0, f"srun ended with {self._srun.wait()}")

    def _lose(self, node: int, how: str) -> None:
        self._gone.add(node)
        remarks = f" ({'; '.join(dict.fromkeys(self._stderr_tail.copy()))})" if self._stderr_tail else ""
        self._events.put(AgentError(event="error", node=node, message=how + remarks))


def srun_command(lease: Lease, agent: Path, *, python: str, gres: Sequence[str]) -> list[str]:
    """Write the command that starts an agent on each node."""
    hosts, count = ",".join(lease.hosts), len(lease.hosts)
    options = [
        *(
            f"--jobid={lease.job}",
            f"--nodelist={hosts}",
            f"--nodes={count}",
            f"--ntasks={count}",
            "--ntasks-per-node=1",
        ),
        # With all of each node, even if another step, such as the user's shell, holds its GPUs.
        *("--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all"),
        *gres,
        # When one agent ends, the others still have their ranks to clean up.
        *("--kill-on-bad-exit=0", "--wait=0", "--no-kill"),
    ]
    return ["srun", *options, python, "-I", "-S", "-B", str(agent.parent / "relay.py"), str(agent), hosts]


@contextmanager
def start_agents(lease: Lease, agent: Path, *, python: str, gpus: int | None) -> Iterator[Allocation]:
    """Start an agent on each node, with `gpus` of the job's GPUs or else all. `agent` is in a shared folder."""
    assert lease.job
    shutil.copy(relay.__file__, agent.parent)
    gres = gres_options(lease.job, lease.hosts, gpus)
    step = _JobStep(lease.hosts, srun_command(lease, agent, python=python, gres=gres))
    try:
        yield step
    finally:
        step.close()

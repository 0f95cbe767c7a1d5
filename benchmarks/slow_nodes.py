"""How often a slow node is named, and how often a healthy one is.

python benchmarks/slow_nodes.py [real] [crowded] [overhead] [simulated] [--runs N]

`real` trains with JAX on four SSH hosts, each with the same CPU quota to stand in for a machine of its own. In half of
the runs one host is held to 80% of its speed, in five ways in turn. `crowded` has healthy runs without quotas, beside
two busy processes. Both need what the tests of clusters need, and `real` needs version 1 of the cpu cgroup.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np

from paceline.agent.waiting.activity import ActivitySampler
from paceline.verdict.slow_nodes import find_slow_nodes

TESTS = Path(__file__).parent.parent / "tests"
sys.path.append(str(TESTS))

from simulated_nodes import SIGNALS, simulate_launch  # noqa: E402

SPEED, STEPS = 0.8, 60
WAYS = ("quota", "stop", "competitor", "sleep", "work")
CORES, PERIOD = 0.35, 10_000


@contextmanager
def quotas(cores):
    """Make a cgroup for each rank. They come before the machine's other work, as machines of their own would."""
    top = Path(tempfile.mkdtemp(prefix="paceline-", dir="/sys/fs/cgroup/cpu"))
    groups = [top / str(rank) for rank in range(len(cores))]
    try:
        (top / "cpu.shares").write_text("32768")
        for group, own in zip(groups, cores, strict=True):
            group.mkdir()
            (group / "cpu.cfs_period_us").write_text(str(PERIOD))
            (group / "cpu.cfs_quota_us").write_text(str(round(own * PERIOD)))
        yield top
    finally:
        for group in filter(Path.exists, [*groups, top]):
            # After an interruption, ranks may still be ending.
            for pid in (group / "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    (top.parent / "cgroup.procs").write_text(pid)
            group.rmdir()


@contextmanager
def four_hosts():
    """Yield a function that runs the training program once, with these arguments and variables."""
    from ssh_hosts import running_hosts

    with running_hosts(4) as hosts, tempfile.TemporaryDirectory() as project:
        hosts.share_python()
        shutil.copy(TESTS / "held_back.py", project)

        def run(*arguments, **env):
            command = ["python", "held_back.py", "jax", *map(str, (STEPS, *arguments))]
            baseline = {"python": sys.executable, "env": env}
            spec = {"workload": {"command": command}, "baseline": baseline, "cluster": hosts.section()}
            Path(project, "spec.yaml").write_text(json.dumps(spec | {"history": False}))
            _, result = hosts.paceline_json("run", "spec.yaml", cwd=project)
            assert result["ok"], result
            return result

        yield run


def real(runs):
    began, paces, named, false_alarms = time.monotonic(), defaultdict(list), Counter(), 0
    with four_hosts() as run:
        for index in range(runs):
            with quotas([CORES] * 4) as cgroups:
                healthy = run(CGROUPS=str(cgroups))
            way, rank = WAYS[index % len(WAYS)], (index + 1) % 4
            with quotas([CORES * (SPEED if (way, each) == ("quota", rank) else 1) for each in range(4)]) as cgroups:
                slow = run(way, rank, SPEED, CGROUPS=str(cgroups))
            false_alarms += bool(healthy["slow_nodes"])
            named[way] += slow["slow_nodes"] == [f"n{rank + 1}"]
            paces["healthy"].append(healthy["sustained_step_seconds"])
            paces[way].append(slow["sustained_step_seconds"])
            print(f"  healthy: {healthy['slow_nodes']}; n{rank + 1} by {way}: {slow['slow_nodes']}", flush=True)
    for way in named:
        speed = median(paces["healthy"]) / median(paces[way])
        print(f"By {way}: named in {named[way]} of {len(paces[way])} runs, which had {speed:.0%} of the healthy speed")
    print(
        f"The slow node alone was named in {named.total()} of {runs} runs, and {false_alarms} of {runs} healthy runs "
        f"named any. Steps took {1000 * median(paces['healthy']):.0f} ms, and all {time.monotonic() - began:.0f} s"
    )


def crowded(runs):
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        with four_hosts() as run:
            false_alarms = sum(bool(run()["slow_nodes"]) for _ in range(runs))
    finally:
        for process in busy:
            process.kill()
            process.wait()
    print(f"On a crowded machine, {false_alarms} of {runs} healthy runs named a node")


def overhead(runs):
    """Measure the CPU time that sampling a process of 64 threads takes, while it has its first pace and later on."""
    threads = "import threading, time\nfor _ in range(63): threading.Thread(target=time.sleep, args=(99,)).start()"
    with subprocess.Popen([sys.executable, "-c", f"{threads}\nthreading.Event().wait()"]) as process:
        sampler = ActivitySampler(lambda: (process.pid, process.pid), enabled=True)
        sampler.begin()
        shares = []
        for seconds in (2, 18, 10):
            began = time.process_time()
            time.sleep(seconds)
            shares.append((time.process_time() - began) / seconds)
        sampler.finish()
        process.kill()
    print(f"Sampling takes {shares[0]:.1%} of a core in the first 2 s, and {shares[2]:.1%} after 20 s")


def simulated(runs):
    random, trials = np.random.default_rng(0), 10 * runs
    for signal in SIGNALS:
        right = false_alarms = seconds = 0
        for _ in range(trials):
            slow = sorted(random.choice(range(1, 512), 3, replace=False).tolist())
            launch = simulate_launch(random, 512, dict.fromkeys(slow, SPEED), signal)
            began = time.perf_counter()
            right += find_slow_nodes([launch]) == tuple(f"n{node}" for node in slow)
            seconds += time.perf_counter() - began
            false_alarms += bool(find_slow_nodes([simulate_launch(random, 512, {}, signal)]))
        print(
            f"By {signal}: exactly the 3 slow nodes of 512 were named in {right} of {trials} launches, and "
            f"{false_alarms} of {trials} healthy ones named any. It took {1000 * seconds / trials:.0f} ms a launch"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (real, crowded, overhead, simulated)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default, real and simulated")
    parser.add_argument("--runs", type=int, default=20, help="of each kind; ten times as many are simulated")
    options = parser.parse_args()
    for name in options.parts or ("real", "simulated"):
        parts[name](options.runs)

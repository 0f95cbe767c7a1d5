"""What Paceline itself costs: start-up, the default gate, supervision and memory. Run it on a quiet machine."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PACELINE = str(Path(sys.executable).with_name("paceline"))
LINE = "completed step: {}, seconds: 0.040, TFLOP/s/device: 1.0, Tokens/s/device: 9.0, total_weights: 9, loss: 1.0"
IDLE = f"""
import sys, time
for step in range(int(sys.argv[1])):
    time.sleep(float(sys.argv[2]))
    print({LINE!r}.format(step))
"""
DEFAULT_GATE = """
import json, resource, paceline
result = paceline.gate()
print(json.dumps([result.headline, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
"""
SUPERVISED = """
import sys
from paceline.clusters.local import LocalCluster
from paceline.experiments.leased.launchers import open_launcher
from paceline.experiments.prepare import prepare
from paceline.records.progress import QUIET
from paceline.spec.load import load_spec
spec = load_spec({"workload": {"command": ["python", "-c", *sys.argv[1:]], "hook": True}})
with (
    prepare(spec, "run", out=None, say=QUIET.say) as experiment,
    LocalCluster().lease() as lease,
    open_launcher(experiment.workloads[0], lease, deadline=lease.deadline, progress=QUIET) as launcher,
):
    launch = launcher.start("baseline", 0)
    launcher.wait(lambda: not launch.alive)
"""


def measure(*argv):
    """Wall seconds, the CPU seconds of the whole process tree, and stdout."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, sum(after[:2]) - sum(before[:2]), output


def cpu_per_step(step, *argv):
    """The time to start up varies by as much as hundreds of steps cost, so each figure is a median."""
    count = round(30 / step)
    runs = [[measure(*argv, IDLE, str(steps), str(step))[1] for steps in (10, 10 + count)] for _ in range(3)]
    short, long = map(median, zip(*runs, strict=True))
    return (long - short) / count


def main():
    bare = median(measure(sys.executable, "-c", "")[0] for _ in range(9))
    helping = median(measure(PACELINE, "--help")[0] for _ in range(9))
    print(f"--help: {helping:.2f} s, {helping / bare:.1f} times an empty Python")
    seconds, _, output = measure(sys.executable, "-c", DEFAULT_GATE)
    headline, megabytes = json.loads(output)
    print(f"default gate: {seconds:.0f} s, controller {megabytes:.0f} MB ({headline})")
    print("supervision, as the CPU time of hook, agent and controller together:")
    for name, length in (("a", 0.02), ("a longer", 0.1)):
        supervised = cpu_per_step(length, sys.executable, "-c", SUPERVISED)
        extra = supervised - cpu_per_step(length, sys.executable, "-u", "-c")
        print(f"  {extra * 1e6:.0f} us, {extra / length:.2%} of {name} step of {length * 1000:.0f} ms")


if __name__ == "__main__":
    main()

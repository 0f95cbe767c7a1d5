"""Paceline's own time on each kind of cluster, its memory with many ranks or hosts, and its speed at sending files.

python benchmarks/scale.py [launches] [ranks] [hosts] [sending]

All but `ranks` need what the tests of clusters need.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import venv
from itertools import pairwise
from pathlib import Path

import paceline
from paceline.experiments.leased import launchers

sys.path.append(str(Path(__file__).parent.parent / "tests"))

# A rank that only prints when it started, and its steps.
RANK = 'date +%s.%N; seq -f "completed step: %g, seconds: 1, Tokens/s/device: 9, loss: 1" 50'
SPEC = {"workload": {"command": ["sh", "-c", RANK]}, "gate": {"budget": "20m"}, "history": False}


def inside(sections, pairs):
    """Run one gate, and print what it measured of itself."""
    measured = {}

    def timed(step):
        def call(*args, **options):
            began = time.perf_counter()
            found = step(*args, **options)
            measured[step.__name__] = time.perf_counter() - began
            measured["ssh_megabytes"] = children_megabytes()
            return found

        return call

    launchers.preflight, launchers.send_project = timed(launchers.preflight), timed(launchers.send_project)
    settings = [f"gate.max_pairs={pairs}", "gate.launch_noise=50%"]
    result = paceline.gate(SPEC | json.loads(sections), set=settings)
    assert result.ratio == 1, result
    starts = [float(log.read_text().split()[0]) for log in sorted(result.run.glob("launches/*/rank-0.*.log"))]
    measured["between"] = max(after - before for before, after in pairwise(starts))
    print(json.dumps(measured | {"megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}))


def children_megabytes():
    """The memory of this process's children, with what they share counted once."""
    children = " ".join(file.read_text() for file in Path("/proc/self/task").glob("*/children")).split()
    lines = (line for pid in children for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def gate(sections, pairs, before=(), folder=None):
    with tempfile.TemporaryDirectory() as empty:
        script = Path(__file__).absolute()
        argv = [*before, "env", "-C", folder or empty, sys.executable, script, "inside", json.dumps(sections)]
        return json.loads(subprocess.check_output([*argv, str(pairs)]))


def on_hosts(hosts):
    """Sections for a gate on SSH hosts, with an environment that is quickly sent."""
    venv.create(environment := hosts.folder / "env", symlinks=True)
    return {"cluster": hosts.section(), "baseline": {"python": str(environment)}}


def launches():
    from kubernetes_cluster import IMAGE_A, IMAGE_B, running_kubernetes
    from slurm_cluster import running_slurm
    from ssh_hosts import running_hosts

    found = {"Four local nodes": gate({"cluster": {"nodes": 4}}, 5)}
    with running_slurm() as slurm:
        allocated = slurm.on("head", "salloc", "-Q", "-N4")
        found["Four Slurm nodes"] = gate({"cluster": {"kind": "slurm", "nodes": 4}}, 5, allocated)
    with running_hosts(4) as hosts:
        found["Four SSH hosts"] = gate(on_hosts(hosts), 5, hosts.on("head"))
    with running_kubernetes() as kubernetes:
        pods = {"cluster": {"kind": "kubernetes", "nodes": 2}, "baseline": {"image": IMAGE_A}}
        found["Two pods, one image"] = gate(pods, 5, kubernetes.on("head"))
        found["Two pods, two images"] = gate(pods | {"candidate": {"image": IMAGE_B}}, 5, kubernetes.on("head"))
    for name, each in found.items():
        print(f"{name}: preflight {each['preflight']:.2f} s, at most {each['between']:.2f} s from launch to launch")


def ranks():
    sizes = {ranks: gate({"cluster": {"nodes": ranks // 128, "processes": 128}}, 1) for ranks in (256, 512, 1024)}
    print(", ".join(f"{ranks} ranks: {each['megabytes']:.0f} MB" for ranks, each in sizes.items()))


def hosts():
    from ssh_hosts import running_hosts

    with running_hosts(64) as hosts, tempfile.TemporaryDirectory() as project:
        Path(project, "data").write_bytes(os.urandom(50 * 10**6))
        found = gate(on_hosts(hosts), 2, hosts.on("head"), project)
    print(
        f"64 SSH hosts, each sent 50 MB: the controller has at most {found['megabytes']:.0f} MB, and its ssh "
        f"processes {found['ssh_megabytes']:.0f} MB; at most {found['between']:.2f} s from launch to launch"
    )


def sending():
    from ssh_hosts import running_hosts

    with running_hosts(8) as hosts, tempfile.TemporaryDirectory() as project:
        with (data := Path(project, "data")).open("wb") as file:
            file.writelines(os.urandom(10**7) for _ in range(100))

        def scp():
            os.sync()
            began = time.perf_counter()
            copies = [hosts.on("head", "scp", "-q", *hosts.options, data, f"{host}:/tmp/data") for host in hosts.nodes]
            assert not any(process.wait() for process in list(map(subprocess.Popen, copies)))
            seconds = time.perf_counter() - began
            for host in hosts.nodes:
                hosts.path(host, "/tmp/data").unlink()
            return seconds

        def send():
            os.sync()
            return gate(sections, 1, hosts.on("head"), project)["send_project"]

        sections = on_hosts(hosts)
        before, first, again, after = scp(), send(), send(), scp()
    print(
        f"1 GB to 8 hosts at once: {first:.1f} s with its hashing, against scp's {before:.1f} and {after:.1f} s, "
        f"which is {first / min(before, after):.2f} times the quicker. The next run takes {again:.2f} s"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["inside"]:
        inside(*sys.argv[2:])
    else:
        parts = {part.__name__: part for part in (launches, ranks, hosts, sending)}
        for name in sys.argv[1:] or parts:
            parts[name]()

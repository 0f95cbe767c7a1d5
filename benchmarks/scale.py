"""Paceline's own time on Slurm, and its memory with many ranks. Needs what the Slurm tests need.

python benchmarks/scale.py [slurm] [ranks]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import paceline
from paceline.experiments import execute

# A rank that only prints its steps, and notes when it started and ended.
RANK = 'date +%s.%N >>"times-$RANK"; seq -f "completed step: %g, seconds: 1, Tokens/s/device: 9, loss: 1" 50'
SPEC = {"workload": {"command": ["sh", "-c", RANK]}, "gate": {"budget": "20m"}, "history": False}


def inside(cluster, pairs):
    """One gate. Prints its preflight's seconds, those from one launch's start to the next, and its megabytes."""
    checked, check = [], execute.preflight

    def timed(*args, **options):
        began = time.perf_counter()
        found = check(*args, **options)
        checked.append(time.perf_counter() - began)
        return found

    execute.preflight = timed
    result = paceline.gate(SPEC | {"cluster": json.loads(cluster)}, set=[f"gate.max_pairs={pairs}"])
    assert result.ratio == 1, result
    gaps = [after - before for before, after in pairwise(map(float, Path("times-0").read_text().split()))]
    print(json.dumps([checked[0], max(gaps), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


def gate(cluster, pairs, before=()):
    with tempfile.TemporaryDirectory() as folder:
        argv = [*before, "env", "-C", folder, sys.executable, Path(__file__).absolute(), "inside", json.dumps(cluster)]
        return json.loads(subprocess.check_output([*argv, str(pairs)]))


def main(parts):
    if "slurm" in parts:
        sys.path.append(str(Path(__file__).parent.parent / "tests"))
        from slurm_cluster import running_slurm

        with running_slurm() as slurm:
            preflight, between, _ = gate({"kind": "slurm", "nodes": 4}, 3, slurm.on("head", "salloc", "-Q", "-N4"))
        print(f"Four Slurm nodes: preflight {preflight:.2f} s, at most {between:.2f} s from one launch to the next")
    if "ranks" in parts:
        sizes = {ranks: gate({"nodes": ranks // 128, "processes": 128}, 1)[2] for ranks in (256, 512, 1024)}
        print(", ".join(f"{ranks} ranks: {size:.0f} MB" for ranks, size in sizes.items()))


if __name__ == "__main__":
    inside(*sys.argv[2:]) if sys.argv[1:2] == ["inside"] else main(sys.argv[1:] or ["slurm", "ranks"])

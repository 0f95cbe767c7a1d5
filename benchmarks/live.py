"""Real gates on this machine. Run it while nothing else does.

    python benchmarks/live.py [identical] [planted] [turns] [jax] [sooner --release FOLDER]

`sooner` runs this checkout in alternation with another one, such as `git worktree add FOLDER 6412530` makes.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import paceline
from paceline.stacks.interpreters import installed_pythons

SPEC = {"workload": "llama-nano", "history": False, "gate": {"budget": "10m"}}
PLANT = str(Path(__file__).with_name("planted").absolute())
PLANTED = {"baseline": {"env": {"PYTHONPATH": PLANT, "PLANTED": 0}}, "candidate": {"env": {"PLANTED": 0.05}}}


def gate(label, **sections):
    with tempfile.TemporaryDirectory() as folder:
        result = paceline.gate(SPEC | sections, out=folder)
    interval = "{:.3f} to {:.3f}".format(*result.interval or (math.nan, math.nan))
    print(f"  {label}: {result.verdict}, {result.ratio or math.nan:.3f} ({interval}),", end=" ")
    print(f"{result.pairs} pairs, {result.seconds:.0f} s. {result.headline}", flush=True)
    return result


def summarise(name, results):
    counts = {str(verdict): sum(result.verdict == verdict for result in results) for verdict in paceline.Verdict}
    grown = sum(any(each.grew for each in result.costs) for result in results)
    seconds = median(result.seconds for result in results)
    print(f"{name}: {counts}, {grown} with a grown cost, median {seconds:.0f} s", flush=True)


def time_to_verdict(checkout, spec):
    """Run the command of a checkout as a user would, and return its wall seconds. Without a spec it is the default."""
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-m", "paceline", "gate", "--json"]
        if spec:
            Path(folder, "spec.yaml").write_text(json.dumps(spec))
            argv.append("spec.yaml")
        env = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src"), "PACELINE_HISTORY": f"{folder}/history"}
        started = time.perf_counter()
        result = json.loads(subprocess.run(argv, cwd=folder, env=env, capture_output=True).stdout)
        seconds = time.perf_counter() - started
    print(f"  {checkout.name}: {seconds:.0f} s, {result['pairs']} pairs. {result['headline']}", flush=True)
    return seconds


def sooner(name, spec, release, gates):
    here = Path(__file__).absolute().parent.parent
    times = [[time_to_verdict(checkout, spec) for checkout in (release, here)] for _ in gates]
    before, now = map(median, zip(*times, strict=True))
    print(f"{name}: a median of {now:.0f} s against {before:.0f} s, {now / before:.2f} of the time", flush=True)


def cost(results):
    """The variance of one pair's log ratio around the true 0, times the seconds that a pair takes."""
    squares = [math.log(ratio) ** 2 for result in results for ratio in result.measures[0].pair_ratios]
    seconds = sum(result.seconds for result in results) / len(squares)
    print(f"  {len(squares)} pairs of {seconds:.1f} s, each with a deviation of {math.sqrt(fmean(squares)):.2%}")
    return fmean(squares) * seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["identical", "planted", "turns", "jax"])
    parser.add_argument("--gates", type=int, default=10)
    parser.add_argument("--release", type=Path)
    arguments = parser.parse_args()
    if "sooner" in arguments.parts and not arguments.release:
        parser.error("sooner needs --release")
    parts, gates = arguments.parts, range(arguments.gates)
    # Too small a tolerance to be settled, so that a gate uses all of its time.
    endless = {"budget": "2m", "tolerance": "0.01%"}
    identical = []
    if "identical" in parts:
        identical = [gate("identical") for _ in gates]
        summarise("Identical arms", identical)
    if "turns" in parts:
        with_turns = cost(identical or [gate("turns", gate=endless)])
        without = cost([gate("alternating", gate=endless | {"turns": "off"})])
        print(f"Variance times seconds is {without / with_turns:.1f} times lower with turns", flush=True)
    if "planted" in parts:
        summarise("Planted 5%", [gate("planted", **PLANTED) for _ in gates])
    if "sooner" in parts:
        sooner("The default gate", None, arguments.release, gates)
        sooner("Planted 5%", SPEC | PLANTED, arguments.release, gates)
    if "jax" in parts:
        # Both on a Python that the newer JAX supports.
        python = next(each.path for each in installed_pythons() if each.version >= (3, 12))
        baseline = {"python": python, "packages": ["jax==0.10.2"], "options": {"steps": 20}}
        candidate = {"packages": ["jax==0.12.1"]}
        gate("JAX 0.10.2 to 0.12.1", workload="llama-tiny", baseline=baseline, candidate=candidate)


if __name__ == "__main__":
    main()

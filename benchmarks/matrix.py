"""A matrix of eight candidates, two of them 5% slower, against eight gates. Run it while nothing else does.

    python benchmarks/matrix.py [simulated] [live]

`simulated` shows the error rates, with the product's rule on made-up noise. `live` shows the time, with real training.
"""

import argparse
import math
import tempfile
import time
from collections import Counter

import numpy as np
from live import PLANT, SPEC
from simulation import STEPS, TOLERANCE

import paceline
from paceline.launch.rounds import MOST_CANDIDATES
from paceline.stats.decision import CEILING, LOOKS, Rule, decide
from paceline.stats.pair import estimate_pair

SLOWDOWNS = (0, 0, 0.05, 0, 0, 0, 0.05, 0)
ROOM = 24
# Standard deviations of log time: of a step, of a launch, and of the machine's wandering from launch to launch.
NOISES = {"quiet": (0.005, 0.002, 0.001), "noisy": (0.03, 0.007, 0.003)}


def simulate(slowdowns, noise, rng, *, shared):
    """Return each candidate's verdict and the number of launches, for one matrix or for as many single gates."""
    step, offset, wander = noise
    rule = Rule(TOLERANCE, ROOM, points=len(slowdowns) if shared else 1, ceiling=CEILING)
    estimates, verdicts = [[] for _ in slowdowns], {}
    launches, level = 0, 0
    while waiting := sorted(set(range(len(slowdowns))) - verdicts.keys(), key=lambda each: len(estimates[each])):
        chunk = waiting[: MOST_CANDIDATES if shared else 1]
        first = [each for each in chunk if (each + len(estimates[each])) % 2]
        seconds = {}
        for each in (*first, None, *(each for each in chunk if each not in first)):
            level, launches = level + rng.normal(0, wander), launches + 1
            loss = 0 if each is None else -math.log1p(-slowdowns[each])
            seconds[each] = np.exp(level + loss + rng.normal(0, offset) + rng.normal(0, step, STEPS)).tolist()
        for each in chunk:
            estimates[each].append(estimate_pair(seconds[None], seconds[each]))
            if (pairs := len(estimates[each])) in LOOKS:
                verdict = decide(estimates[each], rule).verdict
                if verdict != "inconclusive" or pairs == ROOM:
                    verdicts[each] = verdict
    return [verdicts[each] for each in range(len(slowdowns))], launches


def simulated(trials):
    for name, noise in NOISES.items():
        rng = np.random.default_rng(0)

        def run(slowdowns, *, shared=True, noise=noise, rng=rng):
            return [simulate(slowdowns, noise, rng, shared=shared) for _ in range(trials)]

        alarms = sum("regression" in verdicts for verdicts, _ in run([0] * 8)) / trials
        misses = sum(verdicts.count("pass") for verdicts, _ in run([TOLERANCE] * 8)) / (8 * trials)
        together, apart = run(SLOWDOWNS), run(SLOWDOWNS, shared=False)
        right = [["regression" if each else "pass" for each in SLOWDOWNS] == verdicts for verdicts, _ in together]
        launches = sum(count for _, count in together) / sum(count for _, count in apart)
        print(f"{name}: of {trials} matrices of 8 identical candidates, {alarms:.2%} have a false alarm (at most 1%)")
        print(f"{name}: {misses:.1%} of candidates that are slower by the tolerance pass (at most 5%)")
        print(
            f"{name}: all 8 verdicts are right in {sum(right) / trials:.1%}, with {launches:.0%} of 8 gates' launches"
        )


def timed(**sections):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        result = paceline.gate(SPEC | {"baseline": {"env": {"PYTHONPATH": PLANT, "PLANTED": 0}}} | sections, out=folder)
        seconds = time.perf_counter() - started
    for each in getattr(result, "results", [result]):
        print(f"  {each.pairs} pairs. {each.headline}", flush=True)
    return result, seconds


def live(turns):
    # Both ways are timed to their verdicts, without the launches that explain a regression.
    gate = {"budget": "30m", "profile": False, "turns": turns}

    def single_gates(slowdowns):
        return [timed(gate=gate, candidate={"env": {"PLANTED": each}}) for each in slowdowns]

    # Half of the gates on either side, in case the machine drifts.
    gates = single_gates(SLOWDOWNS[:4])
    suite, seconds = timed(gate=gate, matrix={"candidate.env.PLANTED": SLOWDOWNS})
    gates += single_gates(SLOWDOWNS[4:])
    apart = sum(each for _, each in gates)
    for name, results in (("The matrix", suite.results), ("Eight gates", [result for result, _ in gates])):
        found = Counter((slowdown, str(each.verdict)) for slowdown, each in zip(SLOWDOWNS, results, strict=True))
        print(f"{name}: {sum(each.pairs for each in results)} pairs, (slowdown, verdict): {dict(found)}")
    print(f"The matrix took {seconds:.0f} s and eight gates {apart:.0f} s: {seconds / apart:.0%} (at most 75%)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["simulated", "live"])
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--turns", choices=["auto", "off"], default="auto")
    arguments = parser.parse_args()
    if "simulated" in arguments.parts:
        simulated(arguments.trials)
    if "live" in arguments.parts:
        live(arguments.turns)


if __name__ == "__main__":
    main()

"""How often the gate is wrong.

python benchmarks/error_rates.py [recorded] [synthetic] [--gates 1000]
"""

import argparse
from functools import cache, partial
from multiprocessing import Pool

import numpy as np
from replay import FOLDER, Recording, Replay
from simulation import PATTERNS, TOLERANCE, Synthetic, rates

from paceline.launch.turns import WARM_UP_STEPS

recording_named = cache(Recording)


def replayed(name, slowdown, pattern, seed):
    result = Replay(recording_named(name), np.random.default_rng(seed), slowdown=slowdown, pattern=pattern).gate()
    grew = any(cost.grew for cost in result.costs)
    return result.verdict == "pass", result.verdict == "regression", grew, result.seconds


def one_run_alarms(recording):
    """One run of each arm, the mean throughput of the last ten steps, and a fixed threshold."""
    last = [[np.array(row[arm]["steps"][-10:]) for arm in ("baseline", "candidate")] for row in recording.later]
    return np.mean([np.mean(1 / candidate) / np.mean(1 / baseline) < 1 - TOLERANCE for baseline, candidate in last])


def own_slowdown(recording):
    """The share of its throughput that the recorded candidate loses. Drawing pairs does not average it out."""
    totals = [[sum(row[arm]["steps"][WARM_UP_STEPS:]) for arm in ("baseline", "candidate")] for row in recording.later]
    return 1 - np.exp(np.mean([np.log(baseline / candidate) for baseline, candidate in totals]))


def recorded(pool, gates):
    """Through the gate's own loop, with a budget of 10 minutes."""
    cases = [(0, "even"), (TOLERANCE, "even"), (TOLERANCE, "one step"), *((0.03, pattern) for pattern in PATTERNS)]
    for name in sorted((path.stem for path in FOLDER.glob("*.jsonl")), reverse=True):
        recording = recording_named(name)
        print(f"\n{name}: {len(recording.first) + len(recording.later)} pairs.", end=" ")
        print(f"One run against a fixed 2% fails {one_run_alarms(recording):.0%} of them.", end=" ")
        print(f"By chance, its candidate is {own_slowdown(recording):+.2%} slower.\n")
        # Exactly the tolerance, with what the recording has of its own.
        in_all = 1 - (1 - TOLERANCE) / (1 - own_slowdown(recording))
        print("| Slowdown | Pass | Regression | A cost grew | Median time |\n|---" + "|--:" * 4 + "|")
        for slowdown, pattern in (*cases, (in_all, "even")):
            outcomes = np.array(pool.map(partial(replayed, name, slowdown, pattern), range(gates)))
            shares = " | ".join(f"{share:.1%}" for share in outcomes[:, :3].mean(axis=0))
            print(f"| {slowdown:.2%}, {pattern} | {shares} | {np.median(outcomes[:, 3]):.0f} s |", flush=True)


def synthetic_cases():
    for size in (0.001, 0.01, 0.05, 0.15):
        kinds = {
            "independent steps": Synthetic(size),
            "launch offsets": Synthetic(size, offset=size / 2),
            "correlated steps": Synthetic(size, correlation=0.8),
            "drift": Synthetic(size, drift=size / 2),
            "stalls": Synthetic(size, stalls=0.05),
            "all four": Synthetic(size, offset=size / 2, correlation=0.8, drift=size / 2, stalls=0.05),
        }
        for kind, noise in kinds.items():
            yield f"{size:.1%}, {kind}", noise, {"room": 16}
    yield "5.0%, all four, 64 pairs", Synthetic(0.05, 0.025, 0.8, 0.025, 0.05), {"room": 64}
    # Launch noise at the very limit of the default, and a quiet cluster whose noise is given.
    for room in (1, 3):
        yield f"launch noise 1%, assumed, {room} pairs", Synthetic(0.003, offset=0.01 / 2**0.5), {"room": room}
    yield "launch noise 0.3%, given, 3 pairs", Synthetic(0.003, offset=0.002), {"room": 3, "launch_noise": 0.003}
    # At and beyond the ceiling by which a large effect is decided early.
    for size in (0.1, 0.2):
        yield f"launch noise {size:.0%}", Synthetic(0.003, offset=size / 2**0.5), {"room": 16}
    yield "launch noise 20%, given", Synthetic(0.003, offset=0.2 / 2**0.5), {"room": 16, "launch_noise": 0.2}


def synthetic_row(gates, numbered):
    seed, (name, noise, case) = numbered
    same, even, one_step = (
        rates(noise, gates=gates, seed=seed, slowdown=slowdown, pattern=pattern, **case)
        for slowdown, pattern in ((0, "even"), (TOLERANCE, "even"), (TOLERANCE, "one step"))
    )
    cells = same["regression"], same["pass"], even["pass"], one_step["pass"]
    return f"| {name} | {' | '.join(f'{cell:.1%}' for cell in cells)} |"


def synthetic(pool, gates):
    """Through the decision rule alone."""
    print("\n| Noise | Identical: regression | Identical: pass | 2%, even: pass | 2%, one step: pass |")
    print("|---" + "|--:" * 4 + "|")
    for row in pool.imap(partial(synthetic_row, gates), enumerate(synthetic_cases())):
        print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["recorded", "synthetic"])
    parser.add_argument("--gates", type=int, default=1000)
    arguments = parser.parse_args()
    with Pool() as pool:
        for part in arguments.parts:
            {"recorded": recorded, "synthetic": synthetic}[part](pool, arguments.gates)


if __name__ == "__main__":
    main()

"""Records the launches of real gates of identical arms, for error_rates.py to replay.

    python benchmarks/record_noise.py NAME [--gates 4] [--minutes 3] [--neighbour]

It writes benchmarks/noise/NAME.jsonl, with one pair a line. Each arm's step times are in microseconds.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import paceline
from paceline.store.folder import RunFolder
from paceline.verdict.measures import complete_pairs

FOLDER = Path(__file__).with_name("noise")


def neighbour():
    """Keep one core busy for a fifth of the time, in bursts."""
    while True:
        time.sleep(random.expovariate(1 / 4))
        until = time.monotonic() + random.expovariate(1)
        while time.monotonic() < until:
            pass


def row(gate, pair):
    return {"gate": gate, "seconds": round(max(launch.wall_seconds for launch in pair), 2)} | {
        launch.arm: {
            "costs": {name: round(value, 3) for name, value in launch.costs.items()},
            "warm_cache": launch.warm_cache,
            "steps": [round(1e6 * step.seconds) for step in launch.steps[1:]],
        }
        for launch in pair
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--gates", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--neighbour", action="store_true")
    arguments = parser.parse_args()
    if arguments.neighbour:
        multiprocessing.Process(target=neighbour, daemon=True).start()
    # Too small a tolerance to be settled, so that a gate uses all of its time.
    spec = {
        "workload": "llama-nano",
        "history": False,
        "gate": {"tolerance": "0.01%", "budget": 60 * arguments.minutes},
    }
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{arguments.name}.jsonl").open("w") as file:
        for gate in range(arguments.gates):
            with tempfile.TemporaryDirectory() as folder:
                result = paceline.gate(spec, out=folder)
                for pair in complete_pairs(RunFolder(result.run).load().launches):
                    print(json.dumps(row(gate, pair), separators=(",", ":")), file=file, flush=True)
            print(f"{result.pairs} pairs. {result.headline}", flush=True)


if __name__ == "__main__":
    main()

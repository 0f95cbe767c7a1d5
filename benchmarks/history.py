"""How often the history finds a change or imagines one, and how fast it lists: python benchmarks/history.py"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from paceline.history.database import History
from paceline.history.trends import find_trends
from paceline.records.history import Entry

NIGHTS = 60


def nightly(rng, levels, *, rolling=False, workload="llama"):
    """Make an entry for each night, each with a new build.

    Nodes differ by 2.2%, and the ratio to a baseline on the same nodes by 0.5%.
    """
    entries = []
    for night, level in enumerate(levels):
        reference = levels[max(0, night - 1)] if rolling else 1
        baseline, ratio = 1000 * reference * rng.lognormal(0, 0.022), level / reference * rng.lognormal(0, 0.005)
        entries.append(
            Entry(
                id=f"{workload}-{night}",
                time=datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night),
                workload=workload,
                stack="rocm/jax-training + librccl",
                platform="4 x 8 MI355X",
                unit="tokens/s/device",
                nodes=[f"node{each}" for each in rng.choice(32, 4, replace=False)],
                verdict="pass" if ratio > 0.98 else "regression",
                value=baseline * ratio,
                baseline_value=baseline,
                ratio=ratio,
                ran={"build": str(night)},
                baseline_ran={"build": str(night - 1 if rolling else -1)},
            )
        )
    return entries


def rates(series, *, rolling=False):
    """How often a flat series shows a change, and how often a step and a drift are found."""
    rng, found = np.random.default_rng(0), []
    for _ in range(series):
        night = int(rng.integers(10, NIGHTS - 5))
        shapes = (
            np.ones(NIGHTS),
            np.where(np.arange(NIGHTS) < night, 1, 0.98),
            0.997 ** np.maximum(0, np.arange(NIGHTS) - 20),
        )
        flat, step, drift = (find_trends(nightly(rng, levels, rolling=rolling)) for levels in shapes)
        exact = [change.entry for change in step[0].changes] == [f"llama-{night}"]
        drifted = any(change.kind == "drift" and change.ratio < 1 for trend in drift for change in trend.changes)
        found.append((any(trend.changes for trend in flat), exact, drifted))
    return dict(
        zip(("false alarm", "exact night of a 2% drop", "drift of 0.3% a night"), np.mean(found, axis=0), strict=True)
    )


def seconds(*argv, **env):
    began = time.perf_counter()
    subprocess.run([sys.executable, *argv], env=os.environ | env, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    for rolling in (False, True):
        found = ", ".join(f"{name} {rate:.1%}" for name, rate in rates(1000, rolling=rolling).items())
        print(f"Against {'the night before' if rolling else 'a pinned baseline'}: {found}")
    with tempfile.TemporaryDirectory() as folder:
        for workload in range(20):
            for entry in nightly(np.random.default_rng(workload), np.ones(500), workload=f"model-{workload}"):
                History(Path(folder)).add(entry)
        first, *later = (seconds("-m", "paceline", "history", PACELINE_HISTORY=folder) for _ in range(6))
    listing, start = np.median(later), seconds("-m", "paceline", "--help")
    print(f"10,000 runs: listed in {listing:.2f} s, {listing / start:.1f} times --help; {first:.1f} s with a new index")


if __name__ == "__main__":
    main()

"""Runs the gate's own loop on recorded launches, with a clock that only those launches move.

Warm-up, launch length, budget, validity, the loss check and costs are all the product's. No process is started.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from simulation import slow_down

from paceline.experiments import gate_loop
from paceline.launch.collect import unsteady_steps
from paceline.launch.plan import plan_arms
from paceline.launch.turns import WARM_UP_STEPS
from paceline.records.base import ARMS
from paceline.records.evidence import Evidence
from paceline.records.launch import Launch
from paceline.records.stack import PreparedStack
from paceline.records.steps import Step
from paceline.spec.load import load_spec

FOLDER = Path(__file__).with_name("noise")
TOKENS = 1024
EVIDENCE = (Evidence(rank=0, host="replay", witness="start"),)


class Recording:
    """Real pairs of identical arms, from record_noise.py. They are drawn with replacement, and never swapped."""

    def __init__(self, name: str):
        rows = [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]
        # A gate's first pair compiles, and has the workload's own length.
        self.first = [row for row in rows if not row["baseline"]["warm_cache"]]
        self.later = [row for row in rows if row["baseline"]["warm_cache"]]
        self.pair_seconds = float(np.mean([row["seconds"] for row in self.later]))

    def draw(self, rng, pair):
        rows = self.later if pair else self.first
        return rows[rng.integers(len(rows))]

    def __call__(self, rng, pair):
        """Draw the steps after the warm-up alone, as a `Noise` of simulation.py."""
        row = self.draw(rng, pair)
        return tuple(np.array(row[arm]["steps"][WARM_UP_STEPS:]) / 1e6 for arm in ARMS)


class Replay:
    """One gate. It stands in for the launcher, for the runner of pairs and for the clock."""

    def __init__(self, recording, rng, *, slowdown=0.0, pattern="even", budget=600):
        spec = load_spec({"workload": "llama-nano", "gate": {"budget": budget}}).spec
        self.plans = plan_arms(spec, dict.fromkeys(ARMS, PreparedStack(python="python")), [])
        self.deadline, self.now = budget, 0.0
        self.nodes, self.folder = SimpleNamespace(machines=()), SimpleNamespace(path=Path("run"))
        self._recording, self._rng, self._slowdown = recording, rng, {"slowdown": slowdown, "pattern": pattern}

    def gate(self):
        with (
            patch.object(gate_loop, "PairRunner", lambda *args, **options: self),
            patch.object(gate_loop, "time", SimpleNamespace(monotonic=lambda: self.now)),
            patch.object(gate_loop.GateLoop, "_noise_from_history", {}),
        ):
            return gate_loop.GateLoop(self, say=lambda sentence: None).run()

    def run(self, pair, order):
        row, plan = self._recording.draw(self._rng, pair), self.plans["baseline"]
        wanted = plan.framework.expected_steps(plan.workload)
        # The recording has no time for step 0.
        seconds = {arm: np.array(row[arm]["steps"][: wanted - 1]) / 1e6 for arm in ARMS}
        scored = seconds["candidate"][WARM_UP_STEPS:]
        scored[:] = slow_down(scored, self._rng, **self._slowdown)
        wall = row["seconds"] + sum(seconds[arm].sum() - sum(row[arm]["steps"]) / 1e6 for arm in ARMS)
        self.now += wall
        yield [self._launch(arm, pair, row[arm], seconds[arm].tolist(), wall) for arm in order]

    def _launch(self, arm, pair, recorded, seconds, wall):
        steps = [Step(0, loss=_loss(0))]
        steps += [Step(step, time, TOKENS / time, loss=_loss(step)) for step, time in enumerate(seconds, 1)]
        return Launch.model_construct(
            name=f"{pair}-{arm}",
            arm=arm,
            pair=pair,
            took_turns=True,
            clock="hook",
            wall_seconds=wall,
            steps=tuple(steps),
            dropped=unsteady_steps(steps, parked_after=WARM_UP_STEPS - 1),
            lengthened=self.plans[arm].lengthened,
            costs=recorded["costs"],
            warm_cache=recorded["warm_cache"],
            evidence=EVIDENCE,
        )


def _loss(step):
    """The trainer is seeded, so all launches have one curve."""
    return 1 + 6 * math.exp(-step / 100)

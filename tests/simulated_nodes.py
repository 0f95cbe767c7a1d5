"""Launches of many nodes, made up step by step, for the tests and the benchmark of slow nodes."""

import numpy as np

from paceline.records.fleet.pace import DeviceActivity, HostActivity, NodePace
from paceline.records.launch import Launch
from paceline.stats.pace import MOST_STRETCHES

# Nodes that step alone, nodes on CPUs that step together, and nodes on GPUs that do.
SIGNALS = ("step times", "waiting", "traces")
STEPS, TRACED_TURNS = 60, 6
# Healthy nodes differ for good and from step to step, and now and then one stalls for half a step.
BETWEEN_NODES, BETWEEN_STEPS, STALLS = 0.015, 0.03, 0.002
COMMUNICATION = 0.2


def simulate_launch(random, nodes, speeds, signal, *, hosts=None, **fields):
    """Make a launch in which the nodes in `speeds` have that share of the usual speed."""
    work = random.lognormal(0, BETWEEN_NODES, (nodes, 1)) * random.lognormal(0, BETWEEN_STEPS, (nodes, STEPS))
    for node, speed in speeds.items():
        work[node] /= speed
    work += 0.5 * (random.random(work.shape) < STALLS)
    steps = work if signal == "step times" else np.broadcast_to(work.max(0) + COMMUNICATION, work.shape)
    costs, typical = _stretches(steps), np.median(steps, 1)
    shares, zeros = (_stretches(work) / costs).tolist(), (0.0,) * MOST_STRETCHES
    traced = (work / steps)[:, :TRACED_TURNS].tolist()
    paces = []
    for node in range(nodes):
        signs = {}
        if signal == "waiting":
            idle = dict.fromkeys(("stopped", "sleeping", "main_thread", "queued"), zeros)
            signs["activity"] = HostActivity(other_threads=shares[node], **idle)
        if signal == "traces":
            signs["traced"] = DeviceActivity(device="GPU:0", computing=traced[node], idle=zeros[:TRACED_TURNS])
        host = hosts[node] if hosts else f"n{node}"
        paces.append(
            NodePace(node=node, host=host, step_costs=costs[node].tolist(), typical_cost=typical[node], **signs)
        )
    return Launch(**{"name": "001-baseline", "arm": "baseline", "pair": 0} | fields, paces=paces)


def _stretches(table):
    return table.reshape(len(table), MOST_STRETCHES, -1).mean(2)

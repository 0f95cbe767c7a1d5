"""Fleets whose speeds are drawn at random, for the rules of `paceline nodes`."""

from dataclasses import dataclass, field

import numpy as np

from paceline.launch.fleet.measure import FULL_PASSES, measure_fleet
from paceline.launch.fleet.readings import DeviceFigure, Fleet, Readings

SPEEDS = {"matmul": 650e12, "memory": 2.9e12, "network": 360e9}


@dataclass
class SimulatedFleet:
    """Stands in for the probe. Each fault is the share of its speed that a part has left."""

    nodes: int
    devices: int = 1
    seed: int = 0
    # By (node, device, measure), by node and by pair.
    slow_devices: dict = field(default_factory=dict)
    slow_networks: dict = field(default_factory=dict)
    slow_links: dict = field(default_factory=dict)
    # What all have left, and links between racks of 16 nodes.
    everything: float = 1
    across_racks: float = 1
    # The scatter of samples, and of a part from launch to launch. One sample in twenty is also disturbed.
    noise: float = 0.02
    launch_noise: float = 0.015
    # The faults end after so many launches, and the budget too.
    faulty_launches: int = 3
    budget: int = 3

    def __post_init__(self):
        self.hosts = [f"gpu-{node:03}" for node in range(self.nodes)]
        self.requests, self._random = [], np.random.default_rng(self.seed)

    def measure(self, usual=None, passes=FULL_PASSES):
        return measure_fleet(Fleet(self.hosts, usual or {}), self, lambda line: None, passes=passes)

    def __call__(self, request):
        if len(self.requests) == self.budget:
            return None
        self.requests.append(request)
        nodes = range(self.nodes)
        readings = Readings(kinds=dict.fromkeys(nodes, "H100"), setups=dict.fromkeys(nodes, "one"))
        for node in nodes if request.devices else ():
            for device in range(self.devices):
                for name in ("matmul", "memory"):
                    figure = DeviceFigure(node, device, name)
                    readings.devices[figure] = self._samples(name, self.slow_devices.get(figure, 1), request.passes)
        for one, other in (pair for pairs in request.rounds for pair in pairs):
            share = min(self.slow_links.get((one, other), 1), *(self.slow_networks.get(end, 1) for end in (one, other)))
            if one // 16 != other // 16:
                share *= self.across_racks
            readings.links[one, other] = self._samples("network", share, request.passes)
        return readings

    def _samples(self, name, share, count):
        if len(self.requests) > self.faulty_launches:
            share = 1
        logs = self._random.normal(self._random.normal(0, self.launch_noise), self.noise, count)
        disturbed = self._random.random(count) < 0.05
        return (SPEEDS[name] * self.everything * share * np.exp(logs - 0.5 * disturbed)).tolist()

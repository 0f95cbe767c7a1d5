"""What `paceline nodes` names: on four real test hosts with a throttled link or node, and in simulated fleets.

    python benchmarks/nodes.py [--runs 1] [--fleets 20] [real] [simulated]

`real` needs what the tests of SSH hosts need, and `tc`. The targets: each fault is named 19 times in 20, with nothing
else, and at most 1 healthy run in 20 names anything.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

from simulated_fleets import SimulatedFleet
from ssh_hosts import running_hosts

PERIOD = 0.025


@contextmanager
def held_to(hosts, host, share):
    """Let a host's probes run for only this share of the time."""
    done = threading.Event()

    def send(pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def hold():
        while not done.wait(0.001):
            lines = hosts.processes(host).items()
            pids = [pid for pid, line in lines if "DeviceProbe" in line]
            for _ in range(40):
                send(pids, signal.SIGSTOP)
                time.sleep((1 - share) * PERIOD)
                send(pids, signal.SIGCONT)
                time.sleep(share * PERIOD)

    (thread := threading.Thread(target=hold)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def real(runs):
    with running_hosts(4) as hosts, tempfile.TemporaryDirectory() as folder:
        hosts.share_python()
        spec = {"cluster": hosts.section(), "baseline": {"python": sys.executable}, "history": False}
        Path(folder, "spec.json").write_text(json.dumps(spec))
        cases = {
            "healthy": (nullcontext, set()),
            "n1 to n3 held to 1 Gbit/s": (lambda: hosts.throttled("n1", "1gbit", to="n3"), {("link", "n1", "n3")}),
            "all that n2 sends held to 1 Gbit/s": (lambda: hosts.throttled("n2", "1gbit"), {("network", "n2")}),
            "n4 held to 80% of its time": (lambda: held_to(hosts, "n4", 0.8), {("node", "n4")}),
        }
        for name, (fault, expected) in cases.items():
            right, began, count = 0, time.monotonic(), runs if expected else 3 * runs
            for _ in range(count):
                with fault():
                    _, result = hosts.paceline_json("nodes", "spec.json", cwd=folder)
                found = {(part["part"], *part["hosts"]) for part in result["slow"]}
                # A node that is stopped now and then also sends less.
                found -= {("network", part[1]) for part in found if part[0] == "node"}
                right += found == expected and result["outcome"] != "failed"
                print(f"  {result['headline']}", *(part["text"] for part in result["slow"][:1]), sep=". ", flush=True)
            print(f"{name}: right in {right} of {count} runs, of {(time.monotonic() - began) / count:.0f} s")


def simulated(fleets):
    print("nodes  rounds  to confirm  pairs measured  healthy fleets with a name  faults all named, and nothing else")
    for nodes in (4, 5, 8, 32, 128, 512):
        alarms = right = confirming = 0
        for seed in range(fleets):
            healthy, _ = SimulatedFleet(nodes, 8, seed).measure()
            alarms += bool(healthy.slow)
            slow = sorted({(seed + each * nodes // 3) % nodes for each in range(3 if nodes > 8 else 1)})
            fleet = SimulatedFleet(nodes, 8, seed, slow_devices={(node, seed % 8, "matmul"): 0.8 for node in slow})
            expected = {("device", fleet.hosts[node]) for node in slow}
            if seed % 2 or nodes > 8:
                fleet.slow_networks[nodes - 1] = 0.5
                expected.add(("network", fleet.hosts[-1]))
            if not seed % 2 or nodes > 8:
                fleet.slow_links[0, 2] = 0.5
                expected.add(("link", fleet.hosts[0], fleet.hosts[2]))
            result, _ = fleet.measure()
            right += {(part.part, *part.hosts) for part in result.slow} == expected
            confirming = max(confirming, result.confirming_rounds)
        pairs = f"{len(healthy.links):,} of {len(healthy.links) + healthy.unmeasured_pairs:,}"
        rates = f"{f'{alarms} of {fleets}':>26}  {f'{right} of {fleets}':>34}"
        print(f"{nodes:5}  {healthy.rounds:6}  {confirming:10}  {pairs:>14}  {rates}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["simulated", "real"], help="real, simulated, or by default both")
    parser.add_argument(
        "--runs", type=int, default=1, help="real runs of each fault; there are three healthy ones for each"
    )
    parser.add_argument("--fleets", type=int, default=20, help="simulated fleets of each size")
    options = parser.parse_args()
    for part in options.parts:
        {"real": lambda: real(options.runs), "simulated": lambda: simulated(options.fleets)}[part]()

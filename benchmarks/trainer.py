"""The built-in trainer beside real MaxText, on the same JAX, shape, precision and malloc tuning, with cold caches.

python benchmarks/trainer.py [tiny] [long] [experts] [--dtype float32] [--search]
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from paceline.frameworks.base import Placement
from paceline.frameworks.registry import framework
from paceline.spec.cluster import ClusterSpec
from paceline.spec.load import load_spec
from paceline.stacks.prepare import prepare_stacks
from paceline.stacks.tuning import builtin_profiles
from paceline.train.config import parse_config
from paceline.train.flops import flops_per_token

ROOT = Path(__file__).parent.parent
TURNS = 10
SHAPES = {
    "tiny": {"model": "llama-tiny", "batch": 4},
    "long": {"model": "llama-tiny", "batch": 2, "seq_len": 512, "layers": 2, "width": 512, "heads": 8, "kv_heads": 2}
    | {"mlp_dim": 1536},
    "experts": {"model": "mixtral-tiny", "batch": 4},
}
KEYS = {
    "layers": "base_num_decoder_layers",
    "width": "base_emb_dim",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "head_dim": "head_dim",
    "mlp_dim": "base_mlp_dim",
    "vocab_size": "vocab_size",
}
# MaxText's fastest that drop no token, as --search found them.
BEST = {"dense": {}, "experts": {"sparse_matmul": False, "megablox": False, "capacity_factor": -1}}
TRIED = {
    "dense": [{"scan_layers": True}, {"fused_qkv": True, "fused_mlp": True}, {"remat_policy": "minimal"}],
    "experts": [{"sparse_matmul": True}],
}
PEAK = """
import sys, time, jax, jax.numpy as jnp
x, best = jnp.ones((2048, 2048), sys.argv[1]), 1e9
product = jax.jit(lambda x: jnp.dot(x, x, preferred_element_type=jnp.float32))
for _ in range(12):
    began = time.perf_counter(); product(x).block_until_ready(); best = min(best, time.perf_counter() - began)
print(2 * 2048**3 / best)
"""
ENV = os.environ | {name: entry.value for name, entry in builtin_profiles()["cpu"].env.items()}


def maxtext_options(options):
    config = parse_config(options)
    shape = config.shape
    same = {key: getattr(shape, name) for name, key in KEYS.items()}
    same |= {"max_target_length": config.seq_len, "per_device_batch_size": config.batch, "dtype": config.dtype}
    if shape.experts > 1:
        same |= {"decoder_block": "mixtral", "num_experts": shape.experts, "base_moe_mlp_dim": shape.mlp_dim}
        same |= {"num_experts_per_tok": shape.routed_experts}
    return same | {"steps": config.steps}


class Trainer:
    """A training process that starts alone and then runs only in its turns.

    A shared machine's speed wanders by more than we measure.
    """

    def __init__(self, python, name, options, folder):
        workload = load_spec({"workload": {"extends": name, "options": options}}).spec.workload
        folder = Path(tempfile.mkdtemp(dir=folder))
        place = Placement(python, ClusterSpec(), (), 0, "", 0, folder, folder)
        call = framework(workload.framework).invoke(workload, place)
        env = ENV | call.env | {"PYTHONPATH": str(ROOT / "src"), "PYTHONUNBUFFERED": "1"}
        began, self.seconds = time.perf_counter(), []
        self.process = subprocess.Popen(call.argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        self.first_step = self._steps(3)[0] - began

    def turn(self):
        times = self._steps(4)
        self.seconds.append((times[-1] - times[0]) / 3)

    def end(self):
        """Kill the process, and return its peak megabytes."""
        self.process.kill()
        return os.wait4(self.process.pid, 0)[2].ru_maxrss / 1024

    def _steps(self, count):
        os.kill(self.process.pid, signal.SIGCONT)
        lines, times = [], []
        while len(times) < count:
            lines.append(line := self.process.stdout.readline())
            assert line, "".join(lines[-20:])
            if "completed step" in line:
                times.append(time.perf_counter())
        os.kill(self.process.pid, signal.SIGSTOP)
        return times


def compare(python, name, dtype, search):
    options, kind = SHAPES[name] | {"dtype": dtype, "steps": 100}, "experts" if name == "experts" else "dense"
    config, variants = parse_config(options), [{}, *(TRIED[kind] if search else [])]
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        trainers = [Trainer(python, "llama-tiny", options, folder)]
        try:
            for changes in variants:
                settings = maxtext_options(options) | BEST[kind] | changes
                trainers.append(Trainer(python, "llama-tiny-maxtext", settings, folder))
            for _ in range(TURNS):
                for trainer in trainers:
                    trainer.turn()
                peak = max(peak, float(subprocess.check_output([python, "-c", PEAK, dtype], env=ENV)))
        finally:
            memory, *others = [trainer.end() for trainer in trainers]
    builtin, *maxtexts = trainers
    rate = config.batch * config.seq_len / median(builtin.seconds)
    share = rate * flops_per_token(config.shape, config.seq_len) / peak
    print(f"  {name}: {rate:.0f} tokens/s, {share:.0%} of a large product's {peak / 1e9:.0f} GFLOP/s,", end=" ")
    print(f"first step {builtin.first_step:.1f} s, {memory:.0f} MB")
    for changes, other, its_memory in zip(variants, maxtexts, others, strict=True):
        speed = median(its / own for its, own in zip(other.seconds, builtin.seconds, strict=True))
        print(f"    over MaxText {json.dumps(changes) if changes else ''}: speed {speed:.2f},", end=" ")
        print(f"first step {builtin.first_step / other.first_step:.2f}, memory {memory / its_memory:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--dtype", action="append")
    parser.add_argument("--search", action="store_true", help="also try MaxText's other settings")
    arguments = parser.parse_args()
    spec = load_spec(ROOT / "examples/maxtext.yaml").spec
    python = prepare_stacks(spec, ["baseline"], requires=framework("maxtext").requires, say=print)["baseline"].python
    for dtype in arguments.dtype or ["bfloat16", "float32"]:
        print(dtype, flush=True)
        for name in arguments.shapes:
            compare(python, name, dtype, arguments.search)


if __name__ == "__main__":
    main()

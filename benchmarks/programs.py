"""How long it takes to compare two programs of 100,000 instructions, and how much memory.

The programs are real: the plain script with many layers, unrolled and compiled for the CPU, with and without a planted
sort. Compiling them takes a minute or two, so a FOLDER keeps their XLA dumps for the next run.

    python benchmarks/programs.py [FOLDER]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import plants

LAYERS, FEWEST_INSTRUCTIONS = 150, 100_000
SECONDS_TARGET, MEGABYTES_TARGET = 10, 1000
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?[\w.-]+ = ", re.MULTILINE)
DEEPER = {"WIDTH // 64, 6": f"WIDTH // 64, {LAYERS}", '"down")})': '"down")}, unroll=True)'}
COMPILE = """
import jax, numpy as np, train

params, state = train.initialise(np.random.default_rng(0))
batch = np.zeros((train.BATCH, train.LENGTH + 1), np.int32)
jax.jit(train.step, donate_argnums=(0, 1)).lower(params, state, batch).compile()
"""
XLA_PARSER = """
import sys, time
from jax._src.lib import xla_client

texts = [open(path).read() for path in sys.argv[1:]]
began = time.perf_counter()
modules = [xla_client.hlo.hlo_module_from_text(text) for text in texts]
print(time.perf_counter() - began)
"""


def optimised_step(dump):
    return next(dump.glob("*jit_step*after_optimizations.txt"), None)


def make_dump(folder, plant=None):
    """Compile the deep script in the folder, unless that was done before. Return the dump and the plant's places."""
    source, dump = folder / "source", folder / "dump"
    plants.copy_script("plain", source)
    text = (source / "train.py").read_text()
    for old, new in DEEPER.items():
        text = text.replace(old, new)
    (source / "train.py").write_text(text)
    places = plants.apply(plant, source) if plant else set()
    if not optimised_step(dump):
        print(f"Compiling the {folder.name}", flush=True)
        # LLVM's optimisations come after the program that is dumped, and would only take time.
        flags = f"--xla_dump_to={dump} --xla_dump_hlo_module_re=step --xla_backend_optimization_level=0"
        env = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_FLAGS": flags}
        subprocess.run([sys.executable, "-c", COMPILE], cwd=source, env=os.environ | env, check=True)
    return dump, places


def measure(*arguments):
    """Run Python, and return what it printed, its seconds and its peak megabytes."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"It failed with exit code {os.waitstatus_to_exitcode(status)}: {printed}")
    return printed, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def main(folder):
    sort = next(plant for plant in plants.PLAIN if plant.name == "sort")
    baseline, _ = make_dump(folder / "baseline")
    candidate, places = make_dump(folder / "candidate", sort)
    steps = [optimised_step(dump) for dump in (baseline, candidate)]
    for step in steps:
        instructions = len(INSTRUCTION.findall(step.read_text()))
        print(f"The {step.parents[1].name} has {instructions:,} instructions in {step.stat().st_size / 1e6:.0f} MB")
        if instructions < FEWEST_INSTRUCTIONS:
            sys.exit(f"That is fewer than {FEWEST_INSTRUCTIONS:,}: raise LAYERS.")

    printed, _, parser_megabytes = measure("-c", XLA_PARSER, *steps)
    parser_seconds = float(printed)
    print(f"XLA's own parser reads both in {parser_seconds:.1f} s, in a process of {parser_megabytes:.0f} MB")
    printed, seconds, megabytes = measure("-m", "paceline", "profile", baseline, candidate, "--json")
    print(f"paceline profile takes {seconds:.1f} s from start to exit, {seconds / parser_seconds:.1f} times as long,")
    print(f"and {megabytes:.0f} MB. The targets are {SECONDS_TARGET} s and {MEGABYTES_TARGET} MB")
    print("The sort is at", *(f"{file}:{line}" for file, line in places))
    for finding in json.loads(printed)["findings"][:3]:
        print(f"    {finding['kind']}: {finding['file']}:{finding['line']}  {finding['text']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).resolve())

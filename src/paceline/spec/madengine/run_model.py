"""Runs one of madengine's model scripts as madengine does, for the specs beside this file.

`paceline workloads import` copies this file. It needs only the standard library, and is yours to edit.
"""

import argparse
import csv
import json
import math
import os
import re
import select
import shutil
import string
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# By any of these in its output, madengine calls a run failed.
ERRORS = (
    *("Traceback (most recent call last)", "Exception:", "RuntimeError:", "AssertionError:", "ValueError:"),
    *("ImportError:", "ModuleNotFoundError:", "SystemExit", "FAILED", "failed (exitcode:"),
    *("OutOfMemoryError", "HIP out of memory", "CUDA out of memory"),
)
BENIGN = ("FutureWarning", "metrics exporter agent", "initialize the metrics agent", "Metrics will not be exported")

_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_PERFORMANCE = re.compile(rf"performance:\s+({_NUMBER})(?:,?\s*/[A-Za-z]+\s*,?|,)?\s+([^\s,]+)")
_HUGGING_FACE = re.compile(rf"train_samples_per_second['\"\s:=]+({_NUMBER})")
_TIME_UNIT = r"(?:[mun]?s|(?:milli|micro|nano|[mun])?sec(?:ond)?s?|minutes?|hours?)(?![a-z])"
# Such as tokens_per_ms, GB/s and tok_s.
_RATE = re.compile(
    rf"((?<!p)per.?|/){_TIME_UNIT}|throughput|flop|bandwidth|busbw|(?<![a-z])([fqt]ps|gbps)"
    r"|^(?!.*(time|latency)).*(?<![a-z])(toks?|tokens|samples|imgs?|images|steps|[kmgt]i?b)[ _-]s(ec)?(?![a-z])",
    re.I,
)
_TIME = re.compile(rf"latency|elapsed|duration|time(?![a-z])|(?<![a-z])({_TIME_UNIT}|(ttft|tpot|itl)(?![a-z]))", re.I)
_NOT_SPEED = re.compile(r"pass|fail|status|error|loss|perplexity|accuracy|score|mem|bytes", re.I)
_LONGEST_LINE = 1 << 16
_RUN_DIRECTORY = "run_directory"


class ScriptResult(NamedTuple):
    name: str
    value: float
    metric: str


class ScriptOutput:
    """What a script's output has shown so far: its first error and its first result."""

    def __init__(self, errors: list[str], benign: list[str]) -> None:
        self.errors, self.benign = errors, benign
        self.error: str | None = None
        self.performance: ScriptResult | None = None
        self.trainer_rate: ScriptResult | None = None

    def read(self, line: str) -> None:
        if not self.error and not any(text in line for text in self.benign):
            self.error = next((text for text in self.errors if text in line), None)
        if not self.performance and (found := _PERFORMANCE.search(line)):
            self.performance = ScriptResult(found[2], float(found[1]), found[2])
        if not self.trainer_rate and (found := _HUGGING_FACE.search(line)):
            self.trainer_rate = ScriptResult("samples_per_second", float(found[1]), "samples_per_second")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", type=Path, required=True, help="the folder of all scripts")
    parser.add_argument("--folder", default=".", help="this script's folder in there")
    parser.add_argument("--checkout", type=Path, help="a clone of the model's url")
    parser.add_argument("--gpus", type=int, help="how many of the node's GPUs to use; by default all")
    parser.add_argument("--launcher", default="torchrun", help="what MAD_MULTI_NODE_RUNNER starts")
    parser.add_argument("--results", help="the CSV file that the script writes")
    parser.add_argument("--error", action="append", help="a text that means failure, in place of the usual ones")
    parser.add_argument("--benign", action="append", default=[], help="a text whose lines never mean failure")
    parser.add_argument("--no-error-scan", action="store_true", help="no text means failure")
    parser.add_argument("command", nargs="+", help="the script and its arguments, in which $NAME is a variable")
    return parser.parse_args()


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False).stdout
    except OSError:
        return ""


def describe_gpus() -> dict[str, str]:
    """Name the GPUs' vendor and architecture, by which scripts choose their batch."""
    rocminfo = shutil.which("rocminfo") or str(Path(os.environ.get("ROCM_PATH", f"{os.sep}opt/rocm"), "bin/rocminfo"))
    if amd := re.search(r"gfx\w+", output_of(rocminfo)):
        return {"MAD_GPU_VENDOR": "AMD", "MAD_SYSTEM_GPU_ARCHITECTURE": amd[0]}
    if nvidia := re.search(r"GPU \d+: (.+?) \(UUID", output_of("nvidia-smi", "-L")):
        return {"MAD_GPU_VENDOR": "NVIDIA", "MAD_SYSTEM_GPU_ARCHITECTURE": nvidia[1]}
    return {}


def first_gpus(count: int) -> dict[str, str]:
    """Return the variables that hide all but the first so many of the visible GPUs."""
    numbers = [str(number) for number in range(count)]
    variables = {"JAX_LOCAL_DEVICE_IDS": ",".join(numbers)}
    given = {name: os.environ.get(name) for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")}
    # HIP reads both, and PyTorch wants them to agree.
    visible = next((value.split(",") for value in given.values() if value), numbers)
    return variables | dict.fromkeys(given, ",".join(visible[:count]))


def launcher_command(launcher: str, gpus: int) -> str:
    nodes = int(os.environ.get("NNODES", "1"))
    if launcher in ("vllm", "sglang", "sglang-disagg", "primus"):
        return ""
    if nodes == 1 and launcher == "deepspeed":
        return f"deepspeed --num_gpus={gpus}"
    if nodes == 1:
        return f"torchrun --standalone --nproc_per_node={gpus}"
    place = "--node_rank={NODE_RANK} --master_addr={MASTER_ADDR} --master_port={MASTER_PORT}".format_map(os.environ)
    return f"torchrun --nnodes={nodes} --nproc_per_node={gpus} {place}"


def script_environment(options: argparse.Namespace) -> dict[str, str]:
    """Add madengine's variables to the inherited ones, which win."""
    # Paceline lists a rank's GPUs here.
    present = len(re.findall(r"\d+", os.environ.get("JAX_LOCAL_DEVICE_IDS", "")))
    gpus = options.gpus or present or 1
    if 0 < present < gpus:
        sys.exit(f"error: this model needs {gpus} GPUs, and has {present}. Use a larger node, or lower --gpus.")
    variables = {
        "MAD_SYSTEM_NGPUS": str(present),
        "MAD_RUNTIME_NGPUS": str(gpus),
        "NPROC_PER_NODE": str(gpus),
        "GPUS_PER_NODE": str(gpus),
        "MAD_MULTI_NODE_RUNNER": launcher_command(options.launcher, gpus),
        "MAD_GPU_VENDOR": "",
        "MAD_SYSTEM_GPU_ARCHITECTURE": "",
        **(describe_gpus() if present else {}),
        **({"MAD_OUTPUT_CSV": options.results} if options.results else {}),
    }
    # The script's `python3` must be the arm's.
    path = os.environ.get("PATH", os.defpath)
    if (own := Path(sys.executable).parent) != Path(shutil.which("python3") or "").parent:
        path = f"{own}{os.pathsep}{path}"
    return variables | dict(os.environ) | {"PATH": path} | (first_gpus(gpus) if gpus < present else {})


def make_run_directory(options: argparse.Namespace, rank: int) -> Path:
    """Copy the script's folder to a new one beside all scripts, over a copy of the checkout if there is one."""
    # Not resolved: a link would lead out of the launch's private copy.
    root = Path(os.path.normpath(Path.cwd() / options.scripts)).parent
    folder = root / (f"{_RUN_DIRECTORY}_{rank}" if rank else _RUN_DIRECTORY)
    shutil.rmtree(folder, ignore_errors=True)
    for source in filter(None, (options.checkout, options.scripts / options.folder)):
        if not source.is_dir():
            sys.exit(f"error: there is no folder {source}. The comments in the spec say what belongs there.")
        skipped = shutil.ignore_patterns(f"{_RUN_DIRECTORY}*")
        shutil.copytree(source, folder, ignore=skipped, ignore_dangling_symlinks=True, dirs_exist_ok=True)
    return folder


def relay(script: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Pass the script's output on as it comes, and yield it. A daemon that the script leaves is not waited for."""
    assert script.stdout
    while True:
        has_ended = script.poll() is not None
        if select.select([script.stdout], [], [], 0 if has_ended else 0.05)[0]:
            if not (chunk := os.read(script.stdout.fileno(), 1 << 20)):
                return
            # Not print: Paceline would take this process for the one that trains.
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            yield chunk
        if has_ended:
            return


def run_script(command: list[str], folder: Path, env: dict[str, str], output: ScriptOutput) -> int:
    """Run the script, let `output` read its lines, and return its exit code."""
    words = [string.Template(word).safe_substitute(env) for word in command]
    unfinished = b""
    with subprocess.Popen(words, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as script:
        for chunk in relay(script):
            *lines, unfinished = re.split(rb"[\r\n]", unfinished[-_LONGEST_LINE:] + chunk)
            for line in lines:
                output.read(line.decode(errors="replace"))
    output.read(unfinished.decode(errors="replace"))
    return script.returncode


def read_results(file: Path) -> Iterator[ScriptResult]:
    """Yield the rows of a `multiple_results` file that have a number."""
    with file.open(newline="", encoding="utf-8-sig", errors="replace") as text:
        for given in csv.DictReader(text):
            row = {name.strip(): value.strip() for name, value in given.items() if name and value}
            metric = row.get("metric", "")
            with suppress(KeyError, ValueError):
                yield ScriptResult(f"{row.get('model', '')} {metric}".strip(), float(row["performance"]), metric)


def better_of(metric: str) -> str | None:
    """Tell by a metric's name whether higher or lower is better. None if it is not about speed."""
    if _RATE.search(metric):
        return "higher"
    if _TIME.search(metric):
        return "lower"
    return None if _NOT_SPEED.search(metric) else "higher"


def report(results: list[ScriptResult], *, counted: bool) -> None:
    """Print the figures for the gate to judge."""
    measured = [each for each in results if 0 < each.value < math.inf or not better_of(each.metric)]
    if not measured:
        sys.exit(f"error: the script reported {results[0].value} for {results[0].name}, so it measured nothing.")
    # A script that loses a row has done less, in less time.
    figures: dict[str, dict[str, float]] = {"higher": {"number of results": len(measured)} if counted else {}}
    for place, (name, value, metric) in enumerate(measured, 1):
        if better := better_of(metric):
            group = figures.setdefault(better, {})
            group[f"{name} (row {place})" if name in group else name] = value
    sys.stdout.write(f"\npaceline reported: {json.dumps(figures)}\n")


def main() -> None:
    options, rank = parse_options(), int(os.environ.get("RANK", "0"))
    env, folder = script_environment(options), make_run_directory(options, rank)
    files = [folder.parent / options.results, folder / options.results] if options.results else []
    before = {file: file.stat().st_mtime_ns for file in files if file.exists()}
    output = ScriptOutput([] if options.no_error_scan else [*(options.error or ERRORS)], [*BENIGN, *options.benign])
    if code := run_script(options.command, folder, env | {"PWD": str(folder)}, output):
        sys.exit(code if code > 0 else 128 - code)
    # Many scripts exit with 0 after a crash, which would otherwise look like a gain.
    if output.error:
        sys.exit(f"error: the script printed '{output.error}'. If that is harmless, add --benign=TEXT to the command.")
    if rank:
        return
    written = [file for file in files if file.is_file() and file.stat().st_mtime_ns != before.get(file)]
    printed = output.performance or output.trainer_rate
    if files and not (written and (results := list(read_results(written[-1])))):
        sys.exit(f"error: the script wrote no result to {options.results}, so it has failed.")
    if not files and not (results := [printed] if printed else []):
        sys.exit("error: the script printed no line 'performance: NUMBER METRIC', so it has failed.")
    report(results, counted=bool(files))


if __name__ == "__main__":
    main()

"""A stand-in for nvidia-smi, which answers queries from a file of GPUs. `install` puts it in a folder for PATH."""

import json
import os
import signal
import sys
import time
from pathlib import Path

H100 = {"name": "NVIDIA H100 80GB HBM3", "compute_cap": "9.0", "memory.used": 400, "memory.total": 81559}
A100 = H100 | {"name": "NVIDIA A100-SXM4-40GB", "compute_cap": "8.0", "memory.total": 40960}
# As a real one answered.
H200 = {"name": "NVIDIA H200", "compute_cap": "9.0", "memory.used": 0, "memory.total": 143771}

# What a GPU under load answers when it is sampled. It says [N/A] of whatever it lacks.
LOADED = {
    "mig.mode.current": "Disabled",
    "clocks.sm": 1980,
    "clocks.mem": 2619,
    "temperature.gpu": 61,
    "utilization.gpu": 100,
    "power.draw": 500,
    "power.draw.instant": 500,
    "clocks_event_reasons.active": "0x0000000000000004",
    "clocks_throttle_reasons.active": "0x0000000000000004",
}


def install(folder, *nodes, **behaviour):
    """Each of `nodes` is a list of GPUs, and of lines to print between them. The last is for all further nodes.

    `behaviour` may have an exit `code`, a delay in `seconds`, and a `listing` for -L. For a query in a loop it may
    have fields that are `unknown`, and a `loop` that "hangs" or "fails". A file `now.json` goes over each GPU's fields.
    """
    folder.mkdir(exist_ok=True)
    (folder / "gpus.json").write_text(json.dumps({"nodes": nodes} | behaviour))
    (folder / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
    (folder / "nvidia-smi").chmod(0o755)


def main(folder, query, _format=None, loop=None):
    given = json.loads((folder / "gpus.json").read_text())
    with (folder / "calls").open("a") as calls:
        calls.write(f"{query}\n")
    time.sleep(given.get("seconds", 0))
    if query == "-L":
        print(given.get("listing", "Invalid option"))
        return 0 if "listing" in given else 2
    # An agent's command line is `python -I -S -B FOLDER NODE ...`. Whoever else asks is answered as node 0 is.
    caller = Path(f"/proc/{os.getppid()}/cmdline").read_text().split("\0")
    node = int(caller[5]) if caller[1:4] == ["-I", "-S", "-B"] else 0
    rows = given["nodes"][min(node, len(given["nodes"]) - 1)]
    if "SLURM_STEP_ID" in os.environ:  # As in a cgroup, which has only the step's devices.
        rows = [rows[int(index)] for index in os.environ.get("SLURM_STEP_GPUS", "").split(",") if index]
    columns = query.removeprefix("--query-gpu=").split(",")
    if loop:
        return sample(folder, given, rows, columns, int(loop.removeprefix("--loop-ms=")) / 1000)
    print_rows(rows, columns)
    return given.get("code", 0 if rows else 6)


def sample(folder, given, rows, columns, seconds):
    with (folder / "samplers").open("a") as samplers:
        samplers.write(f"{os.getpid()}\n")
    for column in set(columns) & set(given.get("unknown", ())):
        print(f'Field "{column}" is not a valid field to query.')
        return 2
    if given.get("loop") == "hangs":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    while given.get("loop") != "fails":
        now = json.loads((folder / "now.json").read_text()) if (folder / "now.json").exists() else {}
        print_rows([row | now if isinstance(row, dict) else row for row in rows], columns)
        time.sleep(seconds)
    print("Unable to determine the device handle for GPU0: Unknown Error")
    return 15


def print_rows(rows, columns):
    for index, row in enumerate(rows or ["No devices were found"]):
        if isinstance(row, dict):
            gpu = {"index": index, "uuid": f"GPU-{index}932f937-d72c"} | row
            row = ", ".join(str(gpu.get(column, "[N/A]")) for column in columns)
        sys.stdout.buffer.write(row.encode("latin-1") + b"\n")
    # As C's stdio does.
    if sys.stdout.isatty():
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[0]).parent, *sys.argv[1:]))

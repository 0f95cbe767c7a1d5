"""A stand-in for nvidia-smi, which answers queries from a file of GPUs. `install` puts it in a folder for PATH."""

import json
import os
import sys
import time
from pathlib import Path

H100 = {"name": "NVIDIA H100 80GB HBM3", "compute_cap": "9.0", "memory.used": 400, "memory.total": 81559}
A100 = H100 | {"name": "NVIDIA A100-SXM4-40GB", "compute_cap": "8.0", "memory.total": 40960}
# As a real one answered.
H200 = {"name": "NVIDIA H200", "compute_cap": "9.0", "memory.used": 0, "memory.total": 143771}


def install(folder, *nodes, **behaviour):
    """Each of `nodes` is a list of GPUs, and of lines to print between them. The last is for all further nodes.

    `behaviour` may have an exit `code`, a delay in `seconds`, and a `listing` for -L.
    """
    folder.mkdir(exist_ok=True)
    (folder / "gpus.json").write_text(json.dumps({"nodes": nodes} | behaviour))
    (folder / "nvidia-smi").write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
    (folder / "nvidia-smi").chmod(0o755)


def main(folder, query, *_):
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
    for index, row in enumerate(rows or ["No devices were found"]):
        if isinstance(row, dict):
            gpu = {"uuid": f"GPU-{index}932f937-d72c"} | row
            row = ", ".join(str(gpu[column]) for column in query.removeprefix("--query-gpu=").split(","))
        sys.stdout.buffer.write(row.encode("latin-1") + b"\n")
    return given.get("code", 0 if rows else 6)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[0]).parent, *sys.argv[1:]))

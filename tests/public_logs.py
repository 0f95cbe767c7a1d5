"""The real logs that tests read. They are named here, as their folder also holds formats that Paceline cannot read."""

import json

from support import SHARED

FOLDER = SHARED / "data/logs"
READABLE = (
    "maxtext-tpu-deepseek2-10steps.log",
    "maxtext-tpu-dpo-500steps.log",
    "maxtext-tpu-maxtest-outlier.log",
    "megatron-deepspeed-pdsh.log",
    "megatron-srun-skipped-iters.log",
    "nccl-tests-superbench-allreduce.log",
    "torchtitan-srun-4n.log",
    "torchtitan-xpu-105steps.log",
)
# Diagnosis needs only a job's output, in whatever format its steps are.
DIAGNOSABLE = (*READABLE, "mllog-paxml-gpt3.txt", "nemo-progress-bar.log")


def index_entry(name):
    """The log's format, and values that were computed without Paceline."""
    entries = {entry["file"]: entry for entry in json.loads((SHARED / "data/index.json").read_text())}
    return entries[f"logs/{name}"]

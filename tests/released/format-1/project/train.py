"""A stand-in for training, which prints its steps without waiting for them. Each start adds a line to `starts`."""

import math
import os
import sys
import time
from pathlib import Path

get = os.environ.get
with Path("starts").open("a") as file:
    print(get("SECONDS_PER_STEP", 1), file=file)
if Path(f"hang-at-{len(Path('starts').read_text().split())}").exists():
    Path("hanging").touch()
    time.sleep(600)

for step in range(int(get("STEPS", 12))):
    fault = get("FAULT") if step >= 9 else None
    if fault == "crash":
        sys.exit("ImportError: libnccl.so.2: cannot open shared object file: No such file or directory")
    if fault == "hang":
        time.sleep(600)
    seconds = float(get("SECONDS_PER_STEP", 1)) * (3 if fault == "stalls" and step % 5 == 0 else 1)
    loss = math.nan if fault == "nan" else (8 - step / 10) * float(get("LOSS_SCALE", 1))
    figures = f"seconds: {seconds:.3f}, Tokens/s/device: {1024 / seconds:.3f}, total_weights: 1024, loss: {loss:.3f}"
    print(f"completed step: {step}, {figures}")

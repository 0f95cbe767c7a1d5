"""A training script that tells the stand-in nvidia-smi what its GPUs draw: 900 W while it starts, and then WATTS."""

import json
import os
import time
from pathlib import Path

now = Path(os.environ["SENSORS"])
seconds = float(os.environ["STEP_SECONDS"])


def draw(watts):
    own = now.with_suffix(f".{os.getpid()}")
    own.write_text(json.dumps({"power.draw.instant": watts}))
    own.replace(now)


draw(900)
time.sleep(3 * seconds)
for step in range(int(os.environ["STEPS"])):
    draw(900 if step == 0 else int(os.environ["WATTS"]))
    time.sleep(seconds)
    print(
        f"completed step: {step}, seconds: {seconds}, Tokens/s/device: {1000 / seconds}, total_weights: 1000, loss: 1"
    )
time.sleep(2 * seconds)
draw(50)
time.sleep(2 * seconds)

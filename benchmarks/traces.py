"""Traces whose content is known, and how long a million events take: python benchmarks/traces.py"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from paceline.explain.schema import message


def write_trace(path, gpus):
    """Write a trace with these events on each GPU: stream, kernel, operation, and start and end in microseconds."""
    space = message("Space")(hostnames=[b"node"])
    for number, events in enumerate(gpus):
        plane, lines, kernels, stats = space.planes.add(name=f"/device:GPU:{number}"), {}, {}, {}
        for key, name in enumerate((b"correlation_id", b"kernel_details", b"hlo_op", b"hlo_module"), 1):
            plane.stat_kinds.add(key=key).value.name = name
        for stream, kernel, op, start, end in events:
            if stream not in lines:
                lines[stream] = plane.lines.add(name=f"Stream #{stream}")
            if kernel not in kernels:
                kernels[kernel] = len(kernels) + 1
                plane.event_kinds.add(key=len(kernels)).value.name = kernel.encode()
            if op not in stats:
                texts = enumerate(
                    (b"7", b"regs:32 static_shared:0 grid:256,1,1 block:256,1,1", op.encode(), b"jit_step"), 1
                )
                stats[op] = [message("Stat")(kind=kind, text=text).SerializeToString() for kind, text in texts]
            times = {"offset_ps": start * 10**6, "duration_ps": (end - start) * 10**6}
            lines[stream].events.add(kind=kernels[kernel], stats=stats[op], **times)
    path.write_bytes(space.SerializeToString())
    return path


def main():
    kernels = ["nvjet_tst_256x128", "loop_add_fusion", "ncclDevKernel_AllReduce", "fmha_fwd"]
    events = [(at % 4 == 2, kernels[at % 4], f"op.{at % 2000}", 10 * at, 10 * at + 12) for at in range(125_000)]
    with tempfile.TemporaryDirectory() as folder:
        path = write_trace(Path(folder) / "node.xplane.pb", [events] * 8)
        walk = f"import jax\nsum(len(dict(e.stats)) for p in jax.profiler.ProfileData.from_file('{path}').planes"
        seconds = []
        for argv in (["-m", "paceline", "profile", path], ["-c", f"{walk} for l in p.lines for e in l.events)"]):
            began = time.perf_counter()
            subprocess.run([sys.executable, *argv], check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - began)
            if len(seconds) == 1:
                megabytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"A million events: {seconds[0]:.1f} s and {megabytes:.0f} MB,", end=" ")
    print(f"{seconds[0] / seconds[1]:.2f} times one pass over them with JAX's own reader")


if __name__ == "__main__":
    main()

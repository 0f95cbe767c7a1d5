"""Programs that stand for nccl-tests, and the library that they link."""

import re
import subprocess
from pathlib import Path

from libraries import library, search

SOURCE = Path(__file__).with_name("collectives") / "perf.c"
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "alltoall")
# Two sizes.
SMALL_SWEEP = {"minbytes": "1M", "maxbytes": "4M", "run_cycles": 10}

NCCL = """
#include <string.h>
double microseconds(const char *program, const char *type, long bytes) {
    int is_hit = strstr(program, "all_gather") && !strcmp(type, "half") && bytes == 4 << 20;
    return (20 + bytes / 1e5) * (is_hit ? SLOWDOWN : 1);
}
"""


def nccl(folder, slowdown=1.0):
    """A build whose all-gather of 4 MiB of halves takes so many times as long."""
    return library(folder / "libnccl.so.2", "libnccl.so.2", NCCL, f"-DSLOWDOWN={slowdown}")


def build_tests(folder, *, compiler=("mpicc", "-DWITH_MPI")):
    """Make bin/all_reduce_perf and its siblings, which load lib/libnccl.so.2."""
    first, *others = (folder / f"bin/{operation}_perf" for operation in OPERATIONS)
    first.parent.mkdir(parents=True)
    flags = [nccl(folder / "lib"), search("RUNPATH", "$ORIGIN/../lib")]
    subprocess.run([*compiler, SOURCE, "-o", first, *flags], check=True)
    for other in others:
        other.hardlink_to(first)
    return first


def sweep(program, **options):
    """A workload of two sizes."""
    return {"framework": "nccl-tests", "command": [str(program)], "options": SMALL_SWEEP | options}


def open_mpi_files():
    """This machine's Open MPI without its drivers for special networks, by its paths in an image of the same Debian."""
    [lib] = [folder.parent for folder in Path("/usr/lib").glob("*/openmpi")]
    special = re.compile(r"ucx|uct|ofi|psm|openib")
    plugins = [each for name in ("openmpi/lib/openmpi3", "pmix2/lib/pmix") for each in (lib / name).glob("*.so")]
    programs = [Path("/usr/bin/mpirun"), Path("/usr/bin/orted"), lib / "libmpi.so.40"]
    programs += [each for each in plugins if not special.search(each.name)]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    needed = {lib / name for name in re.findall(r"(\S+) => /", linked) if not re.match(r"lib[cm]\.so", name)}
    texts = [each for name in ("/usr/share/openmpi", "/etc/openmpi") for each in Path(name).glob("*.*")]
    return {str(each): each.read_bytes() for each in (*programs, *needed, *texts) if each.is_file()}

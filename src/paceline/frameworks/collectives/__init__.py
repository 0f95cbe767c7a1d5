"""nccl-tests and rccl-tests, which share their flags and their table."""

from dataclasses import replace

from paceline.frameworks.base import Framework, Invocation, Placement
from paceline.frameworks.collectives.sweep import check_sweep, is_supervised, mpirun_command, planned_tests
from paceline.frameworks.collectives.tables import FORMAT
from paceline.frameworks.launching import assignments, base_command, script_args
from paceline.frameworks.scripts.mpi import NEXT_TEST, TOKEN
from paceline.spec.workload import Options, Workload

__all__ = ["FORMAT", "FRAMEWORK", "RCCL_TESTS"]

_DEFAULTS: Options = {"minbytes": "1M", "maxbytes": "1G", "stepfactor": 4, "run_cycles": 10, "check": 1}


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    # The tests count the processes before theirs on the host, and take the next `ngpus` GPUs.
    defaults = _DEFAULTS | {"ngpus": len(placement.gpus) // placement.sharers or 1}
    words: list[str] = []
    for test in planned_tests(workload):
        command = base_command(workload.model_copy(update={"command": test.command}), placement)
        words += [NEXT_TEST + test.operation, *command, *assignments(defaults | test.options)]
    if not is_supervised(workload, placement.cluster):
        return Invocation(tuple(words[1:]))
    supervisor = (placement.python, "-I", "-S", *script_args("mpi"))
    if placement.cluster.ranks == 1:
        return Invocation((*supervisor, *words))
    return Invocation((*supervisor, *mpirun_command(workload), *words), tokens=(TOKEN,))


FRAMEWORK = Framework(
    "nccl-tests",
    (FORMAT,),
    invoke=_invoke,
    check=check_sweep,
    programs=lambda workload: [test.command for test in planned_tests(workload)],
)
RCCL_TESTS = replace(FRAMEWORK, name="rccl-tests")

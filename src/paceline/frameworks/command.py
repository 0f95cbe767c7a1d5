"""Any program that prints its steps in a known format."""

from paceline.frameworks.base import Framework, Invocation, OptionError, Placement
from paceline.frameworks.launching import assignments, base_command
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Workload


def _check(workload: Workload, cluster: ClusterSpec) -> None:
    if not workload.command or not workload.command[0]:
        raise OptionError("no command is given. Add one, such as 'command: [python, train.py]'.")


def _invoke(workload: Workload, placement: Placement) -> Invocation:
    return Invocation((*base_command(workload, placement), *assignments(workload.options)))


FRAMEWORK = Framework("command", formats=(), invoke=_invoke, check=_check)

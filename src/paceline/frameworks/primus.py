"""AMD's launcher, through which MaxText and Megatron can both be started."""

import json
from collections.abc import Mapping

from paceline.frameworks.base import Invocation, OptionError, Placement
from paceline.frameworks.launching import base_command, option_text, script_args
from paceline.spec.cluster import ClusterSpec
from paceline.spec.workload import Options, Workload

# The option that names Primus's experiment file, and so chooses Primus.
CONFIG = "primus_config"


def check_primus(workload: Workload, cluster: ClusterSpec) -> None:
    if workload.options.get(CONFIG) and cluster.processes > 1:
        raise OptionError(
            f"Primus starts a node's processes itself, but cluster.processes is {cluster.processes}. Set it to 1.",
            option=CONFIG,
        )


def primus_invocation(
    workload: Workload, placement: Placement, options: Options, env: Mapping[str, str], defaults: Options | None = None
) -> Invocation:
    """The invocation that has Primus start the framework, with `options` over its experiment file.

    Of `defaults`, MaxText gets those that its version knows.
    """
    overrides = {key: value for key, value in options.items() if key != CONFIG and value is not None}
    unset = {key: option_text(value) for key, value in (defaults or {}).items() if key not in options}
    argv = (
        *(placement.python, *script_args("primus"), json.dumps(unset)),
        *base_command(workload, placement, "primus-cli"),
        *("direct", "--log_file", str(placement.output / f"primus-{placement.rank}.log")),
        *("--", "train", "pretrain", "--config", str(options[CONFIG])),
        *(word for key, value in overrides.items() for word in (f"--{key}", option_text(value))),
    )
    primus_env = {"GPUS_PER_NODE": str(len(placement.gpus) or 1), "PRIMUS_WORKSPACE": str(placement.output)}
    return Invocation(argv, {**env, **primus_env})

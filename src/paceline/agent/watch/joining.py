"""Makes a program's plain `jax.distributed.initialize()` join the launch's other ranks, on any kind of cluster."""

import os
import sys
from typing import Any

from .wrapping import after_import

_VARIABLES = {"JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID"}


def install() -> None:
    after_import("jax._src.distributed", _prepare_jax)


def _prepare_jax() -> None:
    _add_cluster_detector()
    if os.environ.keys() >= _VARIABLES and os.environ["JAX_NUM_PROCESSES"] != "1":
        from .network import prepare_network

        prepare_network(os.environ["JAX_COORDINATOR_ADDRESS"])


def _add_cluster_detector() -> None:
    """Have JAX take the rank's variables, of which it reads only the coordinator's by itself."""
    base: Any = getattr(sys.modules.get("jax._src.clusters"), "ClusterEnv", None)
    if not (detectors := getattr(base, "_cluster_types", None)):
        return

    class PacelineRanks(base):  # type: ignore[misc]
        name = "paceline"

        @classmethod
        def is_env_present(cls) -> bool:
            return os.environ.keys() >= _VARIABLES

        @classmethod
        def get_coordinator_address(cls, *args: object, **kwargs: object) -> str:
            return os.environ["JAX_COORDINATOR_ADDRESS"]

        @classmethod
        def get_process_count(cls) -> int:
            return int(os.environ["JAX_NUM_PROCESSES"])

        @classmethod
        def get_process_id(cls) -> int:
            return int(os.environ["JAX_PROCESS_ID"])

    # The command may start processes with a launcher of its own. Kubernetes's detector would ask the API server.
    launchers = ("OmpiCluster", "SlurmCluster")
    detectors.sort(key=lambda each: (each.__name__ not in launchers, each is not PacelineRanks))

"""Lets JAX's processes reach each other where a host's own name stands for loopback, or a proxy is set."""

import functools
import ipaddress
import os
import socket
import sys
from contextlib import suppress
from typing import Any

# Where the other processes reach this one. Pipelines read it too.
_ADDRESS = "PACELINE_ADDRESS"
_COORDINATOR_KEY = "paceline/coordinator"
_WAIT_MILLISECONDS = 60_000


def prepare_network(coordinator: str) -> None:
    """Keep proxies out of the way to the coordinator, and have Gloo listen on the interface that faces it."""
    env = os.environ
    if env.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        exempt = env.get("no_grpc_proxy") or env.get("no_proxy")
        env["no_grpc_proxy"] = ",".join(filter(None, [exempt, _host(coordinator)]))
    extension: Any = sys.modules.get("jaxlib._jax") or sys.modules.get("jaxlib.xla_extension")
    try:
        state: Any = sys.modules["jax._src.distributed"].global_state
        initialize, make_gloo = state.initialize, extension.make_gloo_tcp_collectives
    except AttributeError:  # This JAX is left to its own choice.
        return

    @functools.wraps(initialize)
    def initialize_and_find_address(*args: Any, **kwargs: Any) -> None:
        initialize(*args, **kwargs)
        with suppress(AttributeError, OSError, RuntimeError):
            env[_ADDRESS] = _own_address(state)

    def make_on_own_address(distributed_client: Any, hostname: str | None = None, interface: str | None = None) -> Any:
        # By default Gloo takes the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
        return make_gloo(distributed_client, hostname if hostname or interface else env.get(_ADDRESS), interface)

    state.initialize, extension.make_gloo_tcp_collectives = initialize_and_find_address, make_on_own_address


def _own_address(state: Any) -> str:
    """Return the address at which the other processes reach this one. All must ask, once they have connected."""
    host = _host(state.coordinator_address)
    own, coordinators = _route(host)
    if host in ("localhost", coordinators):
        return own
    # The coordinator's host may know its own name only as loopback. The last process is on another, if any is.
    if state.process_id == state.num_processes - 1:
        state.client.key_value_set(_COORDINATOR_KEY, coordinators)
    if ipaddress.ip_address(own).is_loopback:
        own, _ = _route(state.client.blocking_key_value_get(_COORDINATOR_KEY, _WAIT_MILLISECONDS))
    return own


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def _route(host: str) -> tuple[str, str]:
    """Return this machine's address on the way to a host, and the host's. IPv4 is preferred."""
    family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM), key=lambda each: each[0])
    with socket.socket(family, kind) as route:
        route.connect(address)  # Sends nothing: it only picks the interface.
        return route.getsockname()[0], route.getpeername()[0]

"""Starting `jax.distributed`, and connecting the processes to process 0."""

import logging
import os
import re
import secrets
import socket
import sys
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import jax
from jax._src import distributed, xla_bridge

from minimax_jax.config.engine import HostOptions
from minimax_jax.distributed.caching import share_compilation_cache
from minimax_jax.distributed.group import ALONE, Cluster, Hosts
from minimax_jax.distributed.links import Links
from minimax_jax.errors import InputError

HEARTBEAT_SECONDS = 30
"""A host that loses power closes no connection. JAX ends the others when it has been silent this long."""
_INVITATION = "minimax-jax/links"

logger = logging.getLogger(__name__)


def join(options: HostOptions) -> Hosts:
    given = vars(options)
    coordinator, num_processes, process_id = options.coordinator, options.num_processes, options.process_id
    if all(value is None for value in given.values()):
        if jax.distributed.is_initialized() and jax.process_count() > 1:
            raise InputError(
                f"JAX already spans {jax.process_count()} processes. An LLM starts them itself: leave out "
                "jax.distributed.initialize, and give it coordinator, num_processes and process_id."
            )
        return ALONE
    if coordinator is None or num_processes is None or process_id is None:
        absent = " and ".join(name for name, value in given.items() if value is None)
        raise InputError(f"Several hosts need coordinator, num_processes and process_id. Give {absent} too.")

    host, port = _parse(coordinator)
    if process_id >= num_processes:
        raise InputError(f"process_id is {process_id}, but {num_processes} processes count up to {num_processes - 1}.")
    if num_processes == 1:
        return ALONE
    if jax.distributed.is_initialized() or xla_bridge.backends_are_initialized():
        raise InputError("JAX has already started. Several hosts must be joined before any other use of it.")
    if not process_id:
        _check_can_listen(host, port)

    logger.info("Process %d is waiting for all %d to meet at %s", process_id, num_processes, coordinator)
    _configure_jax()
    jax.distributed.initialize(
        coordinator,
        int(num_processes),
        int(process_id),
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    peers = {0: _connect(host, process_id)} if process_id else _accept(host, num_processes - 1)
    cluster = Cluster(Links(process_id, {peer: _without_delay(connection) for peer, connection in peers.items()}))
    with cluster.together():
        share_compilation_cache(cluster, _store())
        _try_a_collective()
    return cluster


def _configure_jax() -> None:
    # This service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    # Processes wait for each other for ever unless their programs have the same fingerprint. It covers the call stacks
    # that a program was traced from, which differ between leading and following.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def _parse(coordinator: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):(\d+)", str(coordinator))
    if not found or not 0 < int(found[2]) < 2**16:
        raise InputError(f"coordinator must be HOST:PORT, with process 0's IPv4 address or name, not {coordinator!r}.")
    return found[1], int(found[2])


def _check_can_listen(host: str, port: int) -> None:
    """JAX would crash instead."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise InputError(
            f"Process 0 cannot listen at {host}:{port}: {error.strerror}. The coordinator must be an address of its "
            "own host, with a free port."
        ) from error


def _accept(host: str, count: int) -> dict[int, Connection]:
    key = secrets.token_hex()
    with Listener((host, 0), backlog=count, authkey=key.encode()) as listener:
        _store().key_value_set(_INVITATION, f"{listener.address[1]} {key}")
        connections = [listener.accept() for _ in range(count)]
    return {int(connection.recv_bytes()): connection for connection in connections}


def _connect(host: str, process_id: int) -> Connection:
    port, key = _store().blocking_key_value_get(_INVITATION, 1000 * HEARTBEAT_SECONDS).split()
    connection = Client((host, int(port)), authkey=key.encode())
    connection.send_bytes(str(process_id).encode())
    return connection


def _try_a_collective() -> None:
    """A fault in the network shows now, before the weights load. Gloo greets on stdout, which is kept for results."""
    mesh = jax.sharding.Mesh(jax.devices(), "all")
    count = jax.shard_map(lambda x: jax.lax.psum(x, "all"), mesh=mesh, in_specs=jax.P("all"), out_specs=jax.P())
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        jax.jit(lambda: count(jax.numpy.arange(mesh.size)))().block_until_ready()
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _store() -> Any:
    """The coordinator's table of keys and values."""
    return distributed.global_state.client


def _without_delay(connection: Connection) -> Connection:
    """Otherwise TCP can hold a step's order back for 40 ms, hoping for more to send."""
    with socket.socket(fileno=os.dup(connection.fileno())) as twin:
        twin.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection

"""One compilation cache for several hosts, which process 0 keeps.

Processes wait for each other for ever unless their programs have the same fingerprint, and a cached program has another
than a fresh one. So for each program, process 0 sends the others its entry or says that it has none.
"""

import atexit
import collections
import itertools
import logging
import shutil
import tempfile
from typing import Any

import jax
import numpy as np
from jax._src import cache_key, compilation_cache
from jax._src.lib import xla_client

from minimax_jax.distributed.group import Hosts
from pallas_kernels.common.compat import cpu_features

# Process 0 may be downloading weights. If it dies, the links end the wait.
_PATIENCE_MS = 7 * 24 * 3600 * 1000

logger = logging.getLogger(__name__)


def share_compilation_cache(hosts: Hosts, store: Any) -> None:
    """`store` is the coordinator's table of keys and values."""
    settings = jax.config.values
    if jax.default_backend() == "cpu":
        cache_key._hash_accelerator_config = _hash_cpus
    wanted = bool(settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"])
    (wanted, *_), keys = zip(*hosts.gather([wanted, _key_of_a_probe()]), strict=True)
    if wanted and len(set(keys)) > 1:
        logger.warning("Compiled programs will not be kept, since the hosts differ in devices, JAX or XLA_FLAGS.")
        wanted = False
    jax.config.update("jax_enable_compilation_cache", wanted)
    # XLA's own caches would lie beside the entries, and the hosts would not agree on those.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if wanted and jax.process_index():
        jax.config.update("jax_compilation_cache_dir", folder := tempfile.mkdtemp(prefix="minimax-jax-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    compilation_cache.reset_cache()
    _read_together(store)


def _hash_cpus(hash_obj: Any, accelerators: np.ndarray) -> None:
    """JAX's own hash of CPU devices covers the process's number, so no two processes would have one key."""
    hash_obj.update(repr((accelerators.size, sorted(cpu_features()))).encode())


def _key_of_a_probe() -> str:
    module: Any = jax.jit(lambda: 0).lower().compiler_ir()
    devices = np.array(jax.devices())
    return compilation_cache.get_cache_key(module, devices, xla_client.CompileOptions(), devices[0].client)


def _read_together(store: Any) -> None:
    read: Any = compilation_cache.get_executable_and_time
    lookups: dict[str, itertools.count] = collections.defaultdict(itertools.count)

    def read_together(key: str, options: Any, backend: Any, devices: Any, *rest: Any) -> Any:
        if len({device.process_index for device in devices}) == 1:
            return read(key, options, backend, devices, *rest)
        cache: Any = compilation_cache._get_cache(backend)
        name = f"minimax-jax/compiled/{key}/{next(lookups[key])}"
        if jax.process_index():
            if not (entry := store.blocking_key_value_get_bytes(name, _PATIENCE_MS)):
                return None, None
            cache.put(key, entry)
            return read(key, options, backend, devices, *rest)
        entry = b""
        try:
            if (found := read(key, options, backend, devices, *rest))[0] is not None:
                entry = cache.get(key)
            return found if entry else (None, None)
        finally:
            store.key_value_set_bytes(name, entry or b"")

    compilation_cache.get_executable_and_time = read_together  # type: ignore[assignment]

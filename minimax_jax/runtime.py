"""Settings of the JAX process that an engine needs: the compilation cache and the size of the GPU memory pool."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as cache_internals
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from convert.io.files import cache_folder

logger = logging.getLogger(__name__)

POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
DEFAULT_POOL_FRACTION = 0.75


def enable_compilation_cache() -> None:
    """Keep compiled programs on disk between runs, unless the user has set up or turned off JAX's cache."""
    settings = jax.config.values
    _replace_damaged_entries()
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("Compiled programs will not be kept (%s). Set JAX_COMPILATION_CACHE_DIR to keep them.", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # The sampler's programs are each quick to compile, but many.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX decides at its first compilation whether it has a cache.
    compilation_cache.reset_cache()


@functools.cache
def _replace_damaged_entries() -> None:
    """JAX compiles afresh when it cannot read an entry, but never writes over it. A kill can leave half of one."""
    read: Any = cache_internals.get_executable_and_time

    def read_or_remove(key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(key, *arguments, **keywords)
        except Exception as error:  # Any of three decompressors, or XLA itself, may be the one to notice.
            logger.warning("A compiled program in the cache is damaged (%.200s), and will be replaced.", error)
            Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
            return None, None

    cache_internals.get_executable_and_time = read_or_remove  # type: ignore[assignment]


def request_memory_pool(fraction: float) -> float:
    """Ask for this share of each GPU's memory, and return the share that JAX's pool has or will have.

    The pool is sized once, when JAX first touches a device, and a size that the user has set is left alone.
    """
    for variable in POOL_VARIABLES:
        if os.environ.get(variable):
            return float(os.environ[variable])
    if xla_bridge.backends_are_initialized():
        return DEFAULT_POOL_FRACTION
    os.environ[POOL_VARIABLES[-1]] = str(fraction)
    return fraction


def host_memory() -> int:
    """CPU devices report no limit, and share this."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def format_bytes(count: float) -> str:
    unit, size = next(((u, s) for u, s in [("GiB", 2**30), ("MiB", 2**20)] if abs(count) >= s), ("KiB", 2**10))
    return f"{count / size:.1f} {unit}"

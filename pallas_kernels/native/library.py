"""Loading the compiled kernels that suit this CPU, and calling them."""

import ctypes
import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.native.building import TARGETS, Target, library_path

HANDLERS = ("product", "attention", "selection", "lightning")

logger = logging.getLogger(__name__)


@functools.cache
def cpu_features() -> frozenset[str]:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)", listing.read_text() if listing.exists() else "", re.MULTILINE)
    return frozenset(found[1].split() if found else ())


def best_target() -> Target | None:
    return next((each for each in TARGETS if cpu_features().issuperset(each.features)), None)


@functools.cache
def available() -> bool:
    """The first call loads them, or logs why it cannot."""
    if (target := best_target()) is None:
        logger.info("Every op uses XLA, because the CPU kernels need Linux and AVX2")
        return False
    try:
        register(library_path(target))
    except (OSError, RuntimeError) as error:
        cause = f"do not load ({error})" if library_path(target).exists() else "were not compiled at installation"
        remedy = "With g++ 10 or later, `python -m pallas_kernels.native.building` compiles them"
        logger.warning("Every op uses XLA, which decodes more slowly, because the CPU kernels %s. %s.", cause, remedy)
        return False
    logger.info("The CPU kernels use %s", target.name)
    return True


def register(path: Path) -> None:
    jax.local_devices(backend="cpu")  # If XLA refused a handler as it started, there would be no backend at all.
    library = ctypes.CDLL(str(path))
    for name in (f"minimax_jax_{handler}" for handler in HANDLERS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")


def call(handler: str, results: Any, *arrays: Any, aliases: dict[int, int] | None = None, **attributes: Any) -> Any:
    """An array that is None goes as an empty one."""
    run = jax.ffi.ffi_call(f"minimax_jax_{handler}", results, vmap_method="sequential", input_output_aliases=aliases)
    return run(*(jnp.zeros(0) if each is None else each for each in arrays), **attributes)


def differentiated_as(reference: Callable[..., Any], kernel: Callable[..., Any], *arrays: Any) -> Any:
    """`kernel(*arrays)`. Under differentiation the reference runs in its place, and keeps what its gradient needs."""
    leaves, structure = jax.tree.flatten(arrays)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        moving = {index: each for index, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

        def of_moving(values: dict[int, Any]) -> Any:
            return reference(*jax.tree.unflatten(structure, (dict(enumerate(primals)) | values).values()))

        return jax.jvp(of_moving, ({index: primals[index] for index in moving},), (moving,))

    function = jax.custom_jvp(lambda *leaves: kernel(*jax.tree.unflatten(structure, leaves)))
    function.defjvp(jvp, symbolic_zeros=True)
    return function(*leaves)

"""What every op shares: the choice between XLA and Pallas, and between a real kernel and the interpreter."""

import functools
import logging
import os
import re
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, get_args

import jax
import numpy as np

Kernels = Literal["auto", "xla", "pallas"]
Choice = Literal["xla", "pallas"]

logger = logging.getLogger(__name__)

_OLDEST_JAX = (0, 11, 2)
# Inside a trace only the device's name is known, not its compute capability.
_HOPPER = re.compile(r"\bG?H(20|100|200|800)\b")
# Rounding to 16 bits gives a quarter of this; a wrong mask, index or barrier gives far more.
_TOLERANCE = 1e-2

_checking = True
_interpreter = ThreadPoolExecutor(1, thread_name_prefix="pallas-interpreter")


class Unsupported(ValueError):
    """The kernels were asked for by name, and cannot run."""


def check_kernels(kernels: Kernels) -> None:
    if kernels not in get_args(Kernels):
        raise ValueError(f"kernels must be 'auto', 'xla' or 'pallas', got {kernels!r}")


def narrow(kernels: Kernels, device_kind: str) -> Kernels:
    """Settle for a whole model what does not depend on the op: on most devices no kernel can run."""
    cause = _platform_obstacle(kernels, device_kind)
    if kernels == "xla" or not cause:
        return kernels
    if kernels == "pallas":
        raise Unsupported(f"kernels='pallas' cannot run: {cause}. Use kernels='auto' or 'xla'.")
    logger.info("Every op uses XLA, because %s", cause)
    return "xla"


def skip_checks() -> None:
    """In a process that only compiles, let "auto" choose as it would once the kernels had passed their check."""
    global _checking
    _checking = False


def select(
    op: str,
    kernels: Kernels,
    obstacle: Callable[..., str | None],
    sample: Callable[..., Sequence[jax.Array]],
    settings: tuple[Hashable, ...],
    device: jax.Device | None = None,
) -> Choice:
    """Resolve `kernels` for one op. Each distinct question is answered, and logged, once.

    `obstacle(*settings)` says why the op's kernels cannot take these shapes or dtypes, or is None if they can.
    `sample(choice, *settings)` runs one implementation on a small fixed input.
    """
    check_kernels(kernels)
    return _select(op, kernels, obstacle, sample, settings, device.device_kind if device else target_kind())


def target_kind() -> str:
    """The kind of device being traced for: that of the enclosing mesh, or else of the default device."""
    if device := jax.sharding.get_abstract_mesh().abstract_device:
        return device.device_kind
    default = jax.config.jax_default_device
    return (default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]).device_kind


def on_cpu() -> bool:
    """Whether the XLA versions should take the forms that suit a CPU, and not those for a GPU."""
    return target_kind() == "cpu"


def make_room_for_the_interpreter() -> None:
    """Each interpreted warpgroup blocks one of XLA's CPU threads, and with too few they wait for one another for ever.

    JAX starts a thread for each core or CPU device, when it first touches one, so this must come before that.
    """
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count() or 1, 8)))


def launcher(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function of arrays that launches kernels, passing each its keyword argument `interpret`.

    For a GPU that is None. For a CPU the function is interpreted in a callback, one call at a time and outside any
    mesh, because the interpreter's state is global and devices that run it together corrupt it.
    """

    @jax.jit
    def interpreted(*args: Any) -> Any:
        from jax.experimental.pallas import mosaic_gpu  # Slow to import, and the XLA path must work without it.

        return function(*args, interpret=mosaic_gpu.InterpretGPUParams())

    def on_host(*args: Any) -> Any:
        arrays = jax.tree.map(np.asarray, args)
        return _interpreter.submit(lambda: jax.device_get(interpreted(*arrays))).result()

    @functools.wraps(function)
    def launch(*args: Any) -> Any:
        if target_kind() != "cpu":
            return function(*args, interpret=None)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), jax.eval_shape(interpreted, *args))
        return jax.pure_callback(on_host, shapes, *args, vmap_method="sequential")

    return launch


@functools.cache
def _select(
    op: str,
    kernels: Kernels,
    obstacle: Callable[..., str | None],
    sample: Callable[..., Sequence[jax.Array]],
    settings: tuple[Hashable, ...],
    kind: str,
) -> Choice:
    if kernels == "xla":
        logger.debug("%s: XLA, as asked", op)
        return "xla"
    cause = _platform_obstacle(kernels, kind) or obstacle(*settings)
    if kernels == "pallas":
        if cause:
            raise Unsupported(f"kernels='pallas' cannot run {op}: {cause}. Use kernels='auto' or 'xla'.")
    elif not cause and _checking and (cause := _disagreement(lambda choice: sample(choice, *settings), kind)):
        warnings.warn(f"{op} falls back to XLA on {kind}: {cause}", RuntimeWarning, stacklevel=2)
    if cause:
        logger.info("%s: XLA, because %s", op, cause)
        return "xla"
    logger.info("%s: Pallas, %s", op, "in the interpreter" if kind == "cpu" else f"on {kind}")
    return "pallas"


def _platform_obstacle(kernels: Kernels, kind: str) -> str | None:
    interpreted = kernels == "pallas" and kind == "cpu"
    return _jax_obstacle() or (None if interpreted else _device_obstacle(kind))


def _jax_obstacle() -> str | None:
    if jax.__version_info__ >= _OLDEST_JAX:
        return None
    oldest = ".".join(map(str, _OLDEST_JAX))
    return f"the kernels need jax {oldest} or later (Python 3.12 or later), and this is jax {jax.__version__}"


def _device_obstacle(kind: str) -> str | None:
    return None if _HOPPER.search(kind) else f"the kernels need a Hopper GPU, and the device is {kind}"


def _disagreement(sample: Callable[[Choice], Sequence[jax.Array]], kind: str) -> str | None:
    """What went wrong when the kernels were checked against XLA on a local device of this kind, if anything."""
    device = next((device for device in jax.local_devices() if device.device_kind == kind), None)
    if device is None:
        return "this process has no such device to check the kernels on"

    def run(choice: Choice) -> list[np.ndarray]:
        with jax.default_device(device):
            return [np.asarray(array, np.float64) for array in sample(choice)]

    # The caller may be in the middle of a trace, under a mesh. Both belong to its thread, so a new one is free of them.
    with ThreadPoolExecutor(1) as thread:
        expected = thread.submit(run, "xla").result()
        try:
            actual = thread.submit(run, "pallas").result()
        except Exception as error:
            return f"the kernels failed to run ({type(error).__name__}: {error})"
    worst = np.max([np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True)])
    return None if worst <= _TOLERANCE else f"the kernels disagree with XLA (relative error {worst:.2g})"

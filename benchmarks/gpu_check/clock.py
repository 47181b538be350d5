"""One way of timing for our kernels, XLA and the peers alike."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

REPEATS = 10
_SECONDS_EACH = 0.5


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def measure(call: Callable[[], object], wait: Callable[[object], object]) -> dict[str, float | str]:
    """Median milliseconds of a call that is already compiled. `wait` blocks until its result is ready.

    "wall_ms" is by the host's clock. "ms" adds up the GPU's own kernel times, each call starting from a cold L2 cache;
    it leaves out launch overhead, which would swamp the small cases. Without a GPU or its profiler it is the former.
    """

    def wall() -> float:
        started = time.perf_counter()
        wait(call())
        return 1000 * (time.perf_counter() - started)

    first = wall()
    repeats = min(REPEATS, int(1000 * _SECONDS_EACH / first)) if on_gpu() else 0
    wall_ms = statistics.median([first, *(wall() for _ in range(repeats))])
    if not on_gpu() or not _has_profiler():
        return {"ms": wall_ms, "wall_ms": wall_ms, "clock": "wall"}
    kernel_ms = statistics.median(_kernel_ms(lambda: wait(call())) for _ in range(max(repeats, 1)))
    # The profiler can miss a call's kernels, and then gives no time at all.
    return {"ms": kernel_ms or wall_ms, "wall_ms": wall_ms, "clock": "kernels" if kernel_ms else "wall"}


def _kernel_ms(run: Callable[[], object]) -> float:
    from jax.experimental.mosaic.gpu import profiler

    _filler().sum().block_until_ready()
    # The public `profiler.measure` jits what it times, which a PyTorch call cannot be, and warms the L2 cache first.
    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext
    cupti._cupti_init()
    try:
        run()
    finally:
        kernels = cupti._cupti_get_timings(False)
    return sum(milliseconds for _, milliseconds in kernels)


@functools.cache
def _has_profiler() -> bool:
    try:
        return all(_kernel_ms(lambda: _filler().max().block_until_ready()) > 0 for _ in range(2))
    except (AttributeError, RuntimeError) as error:
        print(f"CUPTI does not work here ({error}), so times are by the wall clock.")
        return False


@functools.cache
def _filler() -> jax.Array:
    """Several times the size of the L2 cache."""
    return jnp.ones(2**26, jnp.float32)

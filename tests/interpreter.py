"""Run Pallas kernels in the interpreter with race detection, and check that they did run."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import jax
import pytest

from pallas_kernels.rope import ops as rope
from pallas_kernels.router import ops as router

needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2 or later")


@contextlib.contextmanager
def race_free() -> Iterator[list]:
    """Fail unless the block interprets a kernel, and none has a race. Fetch the results before the block ends.

    Yields a list that gains an entry for each kernel launch. Only races within a block of the grid can be found,
    since the interpreter runs blocks one after another.
    """
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu

    # JAX has no public record of races, and its private one covers only the latest launch.
    launches, new_record = [], gpu_callbacks.GPURaceDetectionState

    def record(**arguments):
        launches.append(new_record(**arguments))
        return launches[-1]

    mosaic_gpu.set_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True))
    try:
        with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", record):
            yield launches
    finally:
        mosaic_gpu.set_gpu_interpret_mode(None)
        gpu_callbacks.reset_gpu_interpret_mode_state()
    assert launches, "no kernel ran in the interpreter"
    assert not any(launch.races_found for launch in launches), "the interpreter found a race"


@contextlib.contextmanager
def few_blocks() -> Iterator[None]:
    """Leave a prompt's RoPE and routing to XLA. Their kernels have a block for each token, and blocks are slow here."""
    with mock.patch.object(rope, "MOST_HEADS", 64), mock.patch.object(router, "MOST_TOKENS", 8):
        yield

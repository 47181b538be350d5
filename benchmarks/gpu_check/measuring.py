"""What a worker does with one case. Cases hold closures, so they are named to it rather than sent."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpu_check import clock
from benchmarks.gpu_check.case import Case, Peer
from benchmarks.gpu_check.cases import Sizes, cases
from benchmarks.gpu_check.workers import Ready, Result, describe

_WORK = ("bytes", "flops", "fp8", "target_ms", "target_bandwidth")


def measure_limits(ready: Ready) -> Result:
    """A copy's bytes read and written, and square products' arithmetic."""
    numbers, side = (2**29, 8192) if clock.on_gpu() else (2**22, 256)

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.dot(a, b.T, preferred_element_type=jnp.bfloat16)

    def prepare(function: Callable[..., jax.Array], *shapes: jax.ShapeDtypeStruct) -> Callable[[], float]:
        def draw() -> list[jax.Array]:
            return [jax.random.normal(jax.random.key(seed), x.shape).astype(x.dtype) for seed, x in enumerate(shapes)]

        make, compiled = jax.jit(draw).lower().compile(), jax.jit(function).lower(*shapes).compile()

        def seconds() -> float:
            call = functools.partial(compiled, *make())
            call().block_until_ready()
            return float(clock.measure(call, jax.block_until_ready)["ms"]) / 1000

        return seconds

    copy = prepare(jnp.negative, jax.ShapeDtypeStruct((numbers,), jnp.float32))
    wide, narrow = (
        prepare(product, *[jax.ShapeDtypeStruct((side, side), dtype)] * 2)
        for dtype in (jnp.bfloat16, jnp.float8_e4m3fn)
    )
    ready()
    return {
        "bytes_per_second": 8 * numbers / copy(),
        "flops": 2 * side**3 / wide(),
        "fp8_flops": 2 * side**3 / narrow(),
    }


def check(ready: Ready, op: str, sizes: Sizes, name: str) -> Result:
    return _compare(ready, _find(op, sizes, name))[0]


def check_and_time(ready: Ready, op: str, sizes: Sizes, name: str, with_rivals: bool = True) -> Result:
    """A wrong result is not timed. A rival that fails is reported, and costs the case nothing else."""
    case = _find(op, sizes, name)
    result, ours, xla = _compare(ready, case)
    if "failed" in result:
        return result
    result |= {"work": {key: getattr(case, key) for key in _WORK}, "rivals": {}}
    result["pallas"] = clock.measure(ours, jax.block_until_ready)
    if with_rivals:
        result["rivals"]["XLA"] = clock.measure(xla, jax.block_until_ready)
        result["rivals"] |= {peer: _time_peer(case.peers[peer], xla.arguments) for peer in case.peers}
    return result


class _Call:
    """Runs a case again and again, handing back to it the argument that it updates."""

    def __init__(self, case: Case, kernels: str) -> None:
        self.case, self.arguments = case, list[Any]()
        jitted = jax.jit(functools.partial(case.function, kernels=kernels), donate_argnums=case.in_place)
        self.function = jitted.lower(*jax.eval_shape(case.arguments)).compile()

    def __call__(self) -> Any:
        result = self.function(*self.arguments)
        if self.case.in_place is not None:
            self.arguments[self.case.in_place] = result[1]
        return result


def _compare(ready: Ready, case: Case) -> tuple[Result, _Call, _Call]:
    """No array is made before `ready`, since other workers hold the GPU's memory until then."""
    ours, xla, make = _Call(case, "pallas"), _Call(case, "xla"), jax.jit(case.arguments).lower().compile()
    if case.peers and importlib.util.find_spec("torch"):
        import torch  # noqa: F401  (it takes seconds, which should not come out of this task's turn)
    ready()
    ours.arguments = list(make())
    xla.arguments = [jax.tree.map(jnp.copy, x) if i == case.in_place else x for i, x in enumerate(ours.arguments)]
    return _judge(case, ours(), xla()), ours, xla


def _find(op: str, sizes: Sizes, name: str) -> Case:
    return next(case for case in cases(op, sizes) if case.name == name)


def _judge(case: Case, actual: Any, expected: Any) -> Result:
    errors = jnp.stack(jax.tree.leaves(jax.tree.map(_error, actual, expected)))
    error = float("nan") if jnp.isnan(errors).any() else float(errors.max())
    verdict = {} if error <= case.tolerance else {"failed": f"differs from XLA by {error:.2g}, over {case.tolerance}"}
    return {"error": error} | verdict


@jax.jit
def _error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return jnp.mean(actual != expected)
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.sum((actual - expected) ** 2) / jnp.maximum(jnp.sum(expected**2), 1e-30))


def _time_peer(peer: Peer, arguments: list[Any]) -> Result:
    if not importlib.util.find_spec("torch"):
        return {"missing": "torch is not installed"}
    import torch

    def wait(_: object) -> None:
        if clock.on_gpu():
            torch.cuda.synchronize()

    try:
        with torch.inference_mode():
            call = peer(*jax.tree.map(torch.from_dlpack, jax.block_until_ready(arguments)))
            wait(call())
            return clock.measure(call, wait)
    except ImportError as error:
        return {"missing": f"{error.name} is not installed"}
    except Exception as error:
        return {"missing": describe(error)}
    finally:
        torch.cuda.empty_cache()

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
from benchmarks.gpu_check.workers import Result, describe
from pallas_kernels import dispatch


def machine() -> Result:
    """The device, and the limits measured on it: a copy's bytes read and written, and square products' arithmetic."""
    kind = jax.devices()[0].device_kind
    dispatch.narrow("pallas", kind)
    numbers, side = (2**29, 8192) if clock.on_gpu() else (2**22, 256)

    def per_second(amount: int, function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
        call = functools.partial(jax.jit(function), *arrays)
        call().block_until_ready()
        return 1000 * amount / float(clock.measure(call, jax.block_until_ready)["ms"])

    def product(dtype: Any) -> float:
        a, b = jax.random.normal(jax.random.key(0), (2, side, side)).astype(dtype)
        return per_second(2 * side**3, lambda a, b: jnp.dot(a, b.T, preferred_element_type=jnp.bfloat16), a, b)

    return {
        "device": kind,
        "interpreted": not clock.on_gpu(),
        "jax": jax.__version__,
        "bytes_per_second": per_second(8 * numbers, jnp.negative, jax.random.normal(jax.random.key(0), (numbers,))),
        "flops": product(jnp.bfloat16),
        "fp8_flops": product(jnp.float8_e4m3fn),
    }


def precompile(op: str, sizes: Sizes, name: str) -> Result:
    """Fill the compilation cache. Many workers can do this at once, whereas only one may time."""
    case = _find(op, sizes, name)
    jax.jit(case.arguments).lower().compile()
    for kernels in ("pallas", "xla"):
        _jit(case, kernels).lower(*jax.eval_shape(case.arguments)).compile()
    return {}


def check(op: str, sizes: Sizes, name: str) -> Result:
    case = _find(op, sizes, name)
    return _judge(case, *(_Call(case, kernels)() for kernels in ("pallas", "xla")))


def check_and_time(op: str, sizes: Sizes, name: str, with_rivals: bool = True) -> Result:
    """A rival that fails is reported, and costs the case nothing else."""
    case = _find(op, sizes, name)
    ours, xla = _Call(case, "pallas"), _Call(case, "xla")
    xla.arguments = ours.copy_of_arguments()
    result = _judge(case, ours(), xla())
    result |= {"pallas": clock.measure(ours, jax.block_until_ready), "rivals": {}}
    if with_rivals:
        result["rivals"]["XLA"] = clock.measure(xla, jax.block_until_ready)
        result["rivals"] |= {peer: _time_peer(case.peers[peer], xla.arguments) for peer in case.peers}
    return result


class _Call:
    """Runs a case again and again, handing back to it the argument that it updates."""

    def __init__(self, case: Case, kernels: str) -> None:
        self.case, self.function = case, _jit(case, kernels)

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return list(jax.jit(self.case.arguments)())

    def copy_of_arguments(self) -> list[Any]:
        donated = self.case.in_place
        return [jax.tree.map(jnp.copy, x) if place == donated else x for place, x in enumerate(self.arguments)]

    def __call__(self) -> Any:
        result = self.function(*self.arguments)
        if self.case.in_place is not None:
            self.arguments[self.case.in_place] = result[1]
        return result


def _find(op: str, sizes: Sizes, name: str) -> Case:
    return next(case for case in cases(op, sizes) if case.name == name)


def _jit(case: Case, kernels: str) -> Any:
    return jax.jit(functools.partial(case.function, kernels=kernels), donate_argnums=case.in_place)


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

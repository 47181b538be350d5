"""Stand-ins for the Hopper kernels, made of the XLA versions, with a fault in paged decoding at a batch of four."""

import os
import resource
import types

import jax
import jax.numpy as jnp

from pallas_kernels.attention import xla as attention
from pallas_kernels.matmul import xla as matmul
from pallas_kernels.rope import xla as rope
from pallas_kernels.router import xla as router


def _hang(out):
    return jax.lax.while_loop(lambda x: jnp.isfinite(x).all(), lambda x: -x, out)


def _abort(out):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return jax.pure_callback(lambda _: os.abort(), jax.typeof(out), out)


def _refuse(out):
    raise RuntimeError("no kernel image")


FAULTS = {
    "hang": _hang,
    "abort": _abort,
    "raise": _refuse,
    "wrong": lambda out: out.at[0, 0].multiply(1.1),
    "nan": lambda out: out.at[1, 0, 0].set(jnp.nan),
}


def kernels(fault):
    """By the name of the module that each replaces."""

    def paged_decode(q, *rest):
        out = attention.paged_decode(q, *rest)
        return FAULTS[fault](out) if len(q) == 4 else out

    return {
        "pallas_kernels.attention.hopper": types.SimpleNamespace(
            paged_prefill=attention.paged_prefill, paged_decode=paged_decode
        ),
        "pallas_kernels.matmul.hopper": matmul,
        "pallas_kernels.rope.hopper": rope,
        "pallas_kernels.router.hopper": router,
    }

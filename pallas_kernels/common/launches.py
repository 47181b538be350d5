"""Ways of writing small things for which XLA would otherwise launch a GPU kernel more."""

import functools
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.dispatch import with_cpu_form

Arrays = TypeVar("Arrays")

_FEW = 16


@with_cpu_form(jnp.sum)
def fusible_sum(terms: Array, axis: int) -> Array:
    """XLA gives a reduction a kernel of its own, but fuses plain additions into whatever reads them."""
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=axis)) if terms.shape[axis] <= _FEW else terms.sum(axis)


@with_cpu_form(lambda arrays: arrays)
def computed_once(arrays: Arrays) -> Arrays:
    """XLA would sooner compute a cheap value again for each kernel that reads it."""
    return lax.optimization_barrier(arrays)

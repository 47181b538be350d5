"""Ways round the CPU backend of JAX 0.10, which widens a whole bfloat16 array in order to touch a part of it."""

import jax

WIDENS_BFLOAT16 = jax.__version_info__ < (0, 11)


def pin_to_loop(array: jax.Array, counter: jax.Array) -> jax.Array:
    """Tie `array` to a loop's counter, so that XLA cannot hoist a widened copy of it out of the loop."""
    return jax.lax.optimization_barrier((array, counter))[0] if WIDENS_BFLOAT16 else array

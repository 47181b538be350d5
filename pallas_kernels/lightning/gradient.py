"""The prefill's gradient, which is three more runs of the recurrence.

With S_t the state after token t and G_t its gradient,

    dq_t = S_t dout_t        G_t = decay * G_(t+1) + outer(q_t, dout_t)
    dk_t = G_t v_t           dv_t = k_t G_t

so dq runs forwards with the state transposed, and dk and dv run backwards from the final state's gradient.
Nothing is kept from the forward pass but its inputs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float32

from pallas_kernels.lightning import xla
from pallas_kernels.lightning.segments import Pool, Sequences, Slopes, Tokens, read_states, write_states


def prefill_vjp(
    q: Tokens,
    k: Tokens,
    v: Tokens,
    slopes: Slopes,
    pool: Pool,
    sequences: Sequences,
    d_out: Float32[Array, "T H D"],
    d_pool: Pool,
) -> tuple[Tokens, Tokens, Tokens, Pool]:
    """The gradients of q, k, v and the incoming pool, from those of the output and the outgoing pool."""
    starts, lengths, initial_index, final_index = sequences
    none = jnp.full_like(starts, -1)
    dq, _ = xla.prefill(d_out, v, k, slopes, pool.mT, sequences._replace(final_index=none))

    # Sequences that fork from one row each add to its gradient, so each needs a row of its own to write.
    own_row = jnp.arange(len(starts), dtype=jnp.int32)
    d_final = read_states(d_pool, final_index)
    mirrored = Sequences(*(column[::-1] for column in (len(q) - starts - lengths, lengths, own_row, own_row)))
    dk, _ = xla.prefill(v[::-1], d_out[::-1], q[::-1], slopes, d_final.mT, mirrored, decay_first=False)
    dv, d_initial = xla.prefill(k[::-1], q[::-1], d_out[::-1], slopes, d_final, mirrored, decay_first=False)

    d_pool = write_states(d_pool, final_index, jnp.zeros_like(d_final))
    d_pool = d_pool.at[initial_index].add(d_initial, mode="drop", wrap_negative_indices=False)
    return dq.astype(q.dtype), dk[::-1].astype(k.dtype), dv[::-1].astype(v.dtype), d_pool

"""What the lightning ops do with a donated pool, and with arguments that are wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.lightning import lightning_decode, lightning_prefill
from tests.pallas_kernels.lightning.test_lightning import PALLAS, XLA, assert_close, draw, recurrence, table


@pytest.mark.parametrize("version", [XLA, PALLAS])
def test_a_table_that_points_outside_the_arrays_touches_nothing_there(version):
    q, k, v, slopes, pool = draw(32, version.dtype, slopes=(0.2,), rows=1)
    out, new_pool = version(lightning_prefill, q, k, v, slopes, pool, *table((20, 500, 7, 1)))
    assert_close(out, recurrence(q, k, v, slopes, pool, *table((20, 12, -1, -1)))[0], version.tolerance)
    assert new_pool.tobytes() == pool.tobytes()

    token = q[:1], k[:1], v[:1], slopes, pool
    out, new_pool = version(lightning_decode, *token, *table((1, 1)))
    assert_close(out, recurrence(*token, *table((0, 1, -1, -1)))[0], 1e-6)
    assert new_pool.tobytes() == pool.tobytes()


@pytest.mark.parametrize(
    ("op", "tokens", "indices"),
    [
        (lightning_prefill, 600, (4, 3)),
        (lightning_prefill, 8, (4, 1)),
        (lightning_decode, 3, (2, 3)),
        (lightning_decode, 1, (2, 1)),
    ],
)
def test_a_donated_pool_is_updated_in_place(op, tokens, indices):
    q, k, v, slopes, pool = draw(tokens, "float32", rows=200)
    indices = np.zeros(indices, np.int32)
    memory = jax.jit(op, donate_argnums=4).lower(q, k, v, slopes, pool, *indices).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("k", lambda x: x[1:], "q, k and v must share one non-empty shape"),
        ("v", lambda x: x.astype(np.float16), "q, k and v must share one dtype"),
        ("slopes", lambda x: x[:0], r"slopes must have shape \(1,\)"),
        ("slopes", lambda x: x.astype(jnp.bfloat16), "slopes must be float32"),
        ("pool", lambda x: x[0], r"pool must have shape \(rows, 1, 8, 8\)"),
        ("pool", lambda x: x[:0], "at least one row"),
        ("pool", lambda x: x.astype(jnp.bfloat16), "pool must be float32"),
        ("final_index", lambda x: x[1:], r"final_index must have shape \(2,\)"),
        ("initial_index", lambda x: x.astype(np.float32), "initial_index must be int32"),
        ("kernels", lambda _: "triton", "kernels must be 'auto', 'xla' or 'pallas'"),
    ],
)
def test_bad_arguments_are_named(name, change, message):
    arguments = dict(zip(("q", "k", "v", "slopes", "pool"), draw(2, "float32", dim=8), strict=True))
    index = np.int32([0, 1])
    arguments |= {"initial_index": index, "final_index": index, "kernels": "auto"}
    arguments[name] = change(arguments[name])
    with pytest.raises(ValueError, match=message):
        lightning_decode(**arguments)
    with pytest.raises(ValueError, match=message):
        lightning_prefill(**arguments, starts=index, lengths=index)

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import empty_pages, paged_decode, paged_prefill
from tests.interpreter import needs_pallas

TABLE, ROW = np.zeros((1, 1), int), np.ones(1, int)


@needs_pallas
@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "stored", "reason"),
    [
        (1, 64, jnp.bfloat16, jnp.bfloat16, "heads 128 wide, not 64"),
        (17, 128, jnp.bfloat16, jnp.bfloat16, "at most 16 query heads for each KV head, not 17"),
        (1, 128, jnp.float32, jnp.float8_e4m3fn, "do not multiply float32.*float32 queries"),
        (1, 128, jnp.bfloat16, jnp.float32, "do not multiply float32.*float32 cache"),
        (1, 128, jnp.bfloat16, jnp.float8_e4m3fnuz, "Hopper has no float8_e4m3fnuz"),
        (1, 128, jnp.bfloat16, jnp.float16, "the queries' dtype, bfloat16, not float16"),
    ],
)
def test_kernels_asked_for_by_name_say_what_they_cannot_take(heads, dim, dtype, stored, reason):
    q, cache = np.zeros((1, heads, dim), dtype), empty_pages(1, 1, dim, stored)
    with pytest.raises(ValueError, match=f"cannot run paged decode: .*{reason}"):
        paged_decode(q, cache, TABLE, ROW, kernels="pallas")
    with pytest.raises(ValueError, match=f"cannot run paged prefill: .*{reason}"):
        paged_prefill(q, cache, TABLE, ROW, ROW, ROW, kernels="pallas")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.zeros((1, 3, 8), np.float32)}, "a multiple of 2 heads"),
        ({"q": np.zeros((1, 2, 8), np.int32)}, "q must be float32, bfloat16 or float16"),
        ({"q": np.zeros((2, 2, 8), np.float32)}, "one token for each of the table's 1 rows"),
        ({"page_table": ROW}, "page_table must be a non-empty"),
        ({"ends": np.ones(2, int)}, "ends must have shape"),
        ({"ends": np.ones(1)}, "ends must hold integers"),
        ({"kernels": "triton"}, "kernels must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"q": np.zeros((1, 2, 8), np.float32), "page_table": TABLE, "ends": ROW}
    with pytest.raises(ValueError, match=message):
        paged_decode(cache=empty_pages(1, 2, 8, jnp.float32), **good | change)

"""Against transformers as it runs, on inputs that the stored references do not cover."""

import numpy as np
import pytest

from tests import tiny
from tests.support import exhaustive, greedy, small_llm

pytestmark = pytest.mark.live


@pytest.mark.parametrize("name", ["hybrid", "hybrid-hf", "m2-fp8", "m3-mxfp8", *exhaustive("dense", "m2", "m3-nvfp4")])
def test_logits_and_greedy_tokens_match(tmp_path, name):
    from minimax_jax.verify import transformers_model

    folder = tiny.write_checkpoint(tmp_path, name, num_hidden_layers=5, rope_theta=5e6)
    prompt = np.random.RandomState(7).randint(0, 256, 300).tolist()
    llm = small_llm(folder, tensor_parallel_size=2)
    reply = llm.generate({"prompt_token_ids": prompt}, greedy(20))[0].outputs[0].token_ids

    expected = transformers_model.logits(folder, prompt + reply)
    np.testing.assert_allclose(llm.logits(prompt + reply), expected, atol=1e-4, rtol=0)
    assert reply == expected[len(prompt) - 1 : -1, : tiny.STOP_TOKEN + len(tiny.SPECIAL_TOKENS)].argmax(-1).tolist()

import pytest

from minimax_jax.tokenizer import Tokenizer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Some tags are special tokens, one is an ordinary added token, and the rest are spelled in bytes."""
    tiny.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    tokenizer = Tokenizer.find(folder)
    tokenizer.backend.add_special_tokens(["</think>", "]<]minimax[>["])
    tokenizer.backend.add_tokens(["<minimax:tool_call>"])
    return tokenizer

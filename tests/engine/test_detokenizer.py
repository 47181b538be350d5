"""Stop strings, against their plain definition."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax import SamplingParams
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.tokenizer import Tokenizer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer.find(folder)


@settings(deadline=None, derandomize=True)
@given(text=st.text("abc", max_size=30), stops=st.lists(st.text("abc", min_size=2, max_size=6), max_size=4))
def test_text_is_held_back_only_while_a_stop_string_could_begin_in_it(tokenizer, text, stops):
    reply = ReplyText(tokenizer, SamplingParams(stop=stops))
    for end, token in enumerate(text.encode(), start=1):
        stop, seen = reply.add(token), text[:end]
        if found := [(seen.index(each), each) for each in stops if each in seen]:
            assert (len(reply.text), stop) == min(found)
            return
        assert reply.settled == next(
            at for at in range(end + 1) if at == end or any(s.startswith(seen[at:]) for s in stops)
        )


def test_the_work_for_a_token_does_not_grow_with_the_stops_lengths(tokenizer):
    class Counted(str):
        looks = 0

        def __getitem__(self, part):
            Counted.looks += 1
            return str(self)[part]

        def startswith(self, text):
            Counted.looks += 1
            return str(self).startswith(text)

    reply = ReplyText(tokenizer, SamplingParams(stop=[Counted("a" * 250 + str(index)) for index in range(64)]))
    for token in b"aaab" * 100:
        assert (reply.add(token), reply.settled > len(reply.text) - 4) == (None, True)
    assert 0 < Counted.looks <= 2 * 400

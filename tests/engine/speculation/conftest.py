import functools

import pytest

from tests import tiny_drafts
from tests.support import assert_nothing_is_held, small_llm


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    """The folder of one of `tiny_drafts.DRAFTS`, written once."""
    return functools.cache(lambda name: tiny_drafts.write_draft(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def engine(checkpoint, draft):
    """Makes engines that verify three drafts whenever they can, and launch ahead as on a GPU."""
    made = []

    def make(target, method, devices=1, **options):
        config = {"method": method.partition("-")[0], "num_speculative_tokens": 3}
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": draft(method)}
        made.append(small_llm(checkpoint(target), speculative_config=config, tensor_parallel_size=devices, **options))
        made[-1]._engine.policy.choose = lambda sequences: 3
        made[-1]._engine.launches_past_drafts = True
        return made[-1]

    yield make
    for llm in made:
        assert_nothing_is_held(llm._engine.schedulers[0].allocator)

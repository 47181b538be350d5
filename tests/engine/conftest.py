import pytest

from tests.support import assert_nothing_is_held, small_llm


@pytest.fixture(scope="module")
def llm(checkpoint):
    """A hybrid, so that both KV pages and states are in play. Every test must leave it idle and whole."""
    llm = small_llm(checkpoint("hybrid"))
    yield llm
    scheduler = llm._engine.schedulers[0]
    assert not scheduler.running
    assert not scheduler.waiting
    assert_nothing_is_held(scheduler.allocator)

import pytest

from tests.support import small_llm


@pytest.fixture(scope="module")
def llm(checkpoint):
    """A hybrid, so that both KV pages and states are in play. Every test must leave it idle and whole."""
    llm = small_llm(checkpoint("hybrid"))
    yield llm
    scheduler, capacity = llm._engine.scheduler, llm._engine.capacity
    assert not scheduler.running
    assert not scheduler.waiting
    assert sorted(scheduler.allocator.free_pages) == list(range(capacity.pages))
    assert sorted(scheduler.allocator.free_slots) == list(range(capacity.max_num_seqs))

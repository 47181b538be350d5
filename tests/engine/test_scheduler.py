"""The scheduler alone, against a stand-in for the model that checks what each step would read."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax import SamplingParams
from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.buckets import make_buckets
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Sequence
from minimax_jax.engine.text import ReplyText

PARAMS = SamplingParams()


def sequence(prompt, reply):
    return Sequence([0] * prompt, PARAMS, np.zeros(2, np.uint32), prompt + reply, 10**6, ReplyText(None, PARAMS))


def advance(scheduler, plan, unread=()):
    """As in the engine, a decode step's tokens are read a step late. Returns the sequences that have one waiting."""
    prefilled, decoded = ([chunk.sequence for chunk in chunks if chunk.emits] for chunks in plan)
    for chunk in plan.prefill + plan.decode:
        chunk.sequence.computed = chunk.end
    for each in prefilled + decoded:
        each.unread += 1
    for each in [*unread, *prefilled]:
        each.unread -= 1
        each.append(0, ())
        if each.finished:
            scheduler.remove(each)
    return decoded


@settings(deadline=None, max_examples=150, derandomize=True)
@given(
    requests=st.lists(st.tuples(st.integers(1, 260), st.integers(1, 124)), min_size=1, max_size=10),
    pages=st.integers(3, 8),
    slots=st.integers(1, 5),
    budget=st.integers(1, 300),
)
def test_every_request_finishes_and_reads_only_what_it_wrote(requests, pages, slots, budget):
    buckets = make_buckets(slots, budget)
    scheduler = Scheduler(Allocator(pages, slots), buckets[-1].tokens, buckets[-1].rows)
    sequences, page_holds, slot_holds = [sequence(*request) for request in requests], {}, {}
    for each in sequences:
        scheduler.add(each)

    unread = []
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        assert plan.prefill or plan.decode or unread
        assert not any(chunk.sequence.unread for chunk in plan.prefill)
        assert sum(chunk.length for chunk in plan.prefill) <= budget
        assert len(plan.prefill) <= buckets[-1].rows
        for owner, start, end in plan.prefill + plan.decode:
            assert start == 0 or slot_holds[owner.slot] == (owner, start)
            assert all(page_holds[owner.pages[i]] == (owner, i) for i in range(-(-start // 128)))
            slot_holds[owner.slot] = owner, end
            page_holds.update({owner.pages[i]: (owner, i) for i in range(-(-end // 128))})
        unread = advance(scheduler, plan, unread)

    assert [len(each.generated) for each in sequences] == [reply for _, reply in requests]
    assert sorted(scheduler.allocator.free_pages) == list(range(pages))


def test_decoding_goes_on_during_a_long_prefill():
    scheduler, short, long = Scheduler(Allocator(20, 2), 64, 2), sequence(4, 100), sequence(1000, 1)
    scheduler.add(short)
    scheduler.add(long)
    unread = []
    for _ in range(10):
        unread = advance(scheduler, scheduler.plan(), unread)
    assert (short.length, long.computed) == (14, 636)

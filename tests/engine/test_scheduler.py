"""The scheduler alone, against a stand-in for the model that checks what each step would read."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax import SamplingParams
from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Sequence
from tests.support import assert_nothing_is_held

PARAMS = SamplingParams()


def sequence(prompt, reply):
    return Sequence(prompt, PARAMS, np.zeros(2, np.uint32), len(prompt) + reply, 10**6, ReplyText(None, PARAMS))


def advance(scheduler, plan, unread=()):
    """As in the engine, a step's tokens are read a step late. Returns the sequences that have one waiting."""
    scheduler.launched(chunks := plan.decode + plan.prefill)
    for each in unread:
        each.unread -= 1
        each.append(0, ())
        if each.finished:
            scheduler.remove(each)
    return [chunk.sequence for chunk in chunks if chunk.emits]


def run(scheduler, prompt, reply=1):
    """The number of the prompt's tokens that came from the cache."""
    scheduler.add(alone := sequence(list(prompt), reply))
    unread = []
    while not alone.finished:
        unread = advance(scheduler, scheduler.plan(), unread)
    return alone.cached_tokens


# Replies are all zeros, so these prompts share pages with each other's prompts and replies.
PROMPTS = st.builds(lambda zeros, rest: [0] * zeros + rest, st.integers(1, 400), st.sampled_from([[], [1], [2] * 130]))


@settings(deadline=None, max_examples=200, derandomize=True)
@given(
    requests=st.lists(st.tuples(PROMPTS, st.integers(1, 238), st.sampled_from([1, 1, 3])), min_size=1, max_size=10),
    pages=st.integers(6, 14),
    slots=st.integers(1, 5),
    snapshots=st.integers(0, 4),
    budget=st.integers(1, 300),
)
def test_every_request_finishes_and_reads_only_what_its_tokens_wrote(requests, pages, slots, snapshots, budget):
    step_tokens, page_holds, state_holds = max(budget, 2 * slots), {}, {}
    scheduler = Scheduler(Allocator(pages, slots, snapshots, True), budget, step_tokens)
    sequences = [sequence(prompt, reply) for prompt, reply, n in requests for _ in range(n)]
    for each in sequences:
        scheduler.add(each)

    unread = []
    while scheduler.running or scheduler.waiting:
        plan = scheduler.plan()
        assert plan.prefill or plan.decode or unread
        assert not any(chunk.sequence.unread for chunk in plan.prefill)
        assert sum(chunk.length for chunk in plan.prefill) <= budget
        assert sum(chunk.length for chunk in plan.decode + plan.prefill) <= step_tokens
        for page, new_page, state, new_state in plan.forks:
            page_holds[new_page], state_holds[new_state] = page_holds.get(page), state_holds.get(state)
        for owner, start, end, _, source, target, _ in (chunks := plan.decode + plan.prefill):
            tokens, others = bytes(owner.tokens) + bytes(owner.unread), [c for c in chunks if c.sequence is not owner]
            assert not (start and snapshots) or state_holds[source] == tokens[:start]
            assert all(target not in (other.source, other.target) for other in others)
            for index, page in enumerate(owner.pages[: -(-end // 128)]):
                if index * 128 < start:
                    assert page_holds[page] == tokens[: min(start, index * 128 + 128)]
                if index >= start // 128:
                    page_holds[page] = tokens[: min(end, index * 128 + 128)]
            state_holds[target] = tokens[:end]
        unread = advance(scheduler, plan, unread)

    assert [len(each.generated) for each in sequences] == [reply for _, reply, n in requests for _ in range(n)]
    assert_nothing_is_held(scheduler.allocator)


def test_decoding_goes_on_during_a_long_prefill():
    scheduler, short, long = (
        Scheduler(Allocator(20, 2, 0, True), 64, 128),
        sequence([1] * 4, 100),
        sequence([2] * 999, 1),
    )
    scheduler.add(short)
    scheduler.add(long)
    unread = []
    for _ in range(10):
        unread = advance(scheduler, scheduler.plan(), unread)
    assert (short.length, long.computed) == (14, 636)


def test_the_least_recently_used_pages_go_first_and_a_prompts_last_before_its_first():
    scheduler = Scheduler(Allocator(7, 1, 0, True), 512, 512)
    a, b, c, d = ([token] * 257 for token in range(1, 5))
    assert [run(scheduler, prompt) for prompt in (a, b, c, a)] == [0, 0, 0, 256]
    assert run(scheduler, d[:129]) == 0
    assert [run(scheduler, prompt) for prompt in (c, a, b)] == [256, 256, 128]


def test_the_least_recently_used_snapshot_goes_first():
    scheduler = Scheduler(Allocator(20, 1, 2, True), 512, 512)
    a, b, c = ([token] * 200 for token in range(1, 4))
    assert [run(scheduler, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 128, 0, 128, 0]


def test_a_long_reply_keeps_one_snapshot_and_the_prompts():
    scheduler, other, prompt = Scheduler(Allocator(20, 1, 4, True), 512, 512), [2] * 200, [1] * 200
    run(scheduler, other), run(scheduler, prompt, reply=1000)
    assert [run(scheduler, each) for each in (prompt + [0] * 1000, prompt, other)] == [1152, 128, 128]

"""The schedulers and their balancer, against a stand-in for the model that checks what each step would read."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minimax_jax import SamplingParams
from minimax_jax.engine.allocator import Allocator
from minimax_jax.engine.balancer import Balancer
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.engine.scheduler import Scheduler
from minimax_jax.engine.sequence import Sequence
from tests.support import assert_nothing_is_held

PARAMS = SamplingParams()


def sequence(prompt, reply):
    return Sequence(prompt, PARAMS, np.zeros(2, np.uint32), len(prompt) + reply, 10**6, ReplyText(None, PARAMS))


def groups(count, pages, slots, snapshots=0, budget=512, step_tokens=512):
    return Balancer([Scheduler(Allocator(pages, slots, snapshots, True), budget, step_tokens) for _ in range(count)])


def advance(balancer, plans, unread=()):
    """As in the engine, a step's tokens are read a step late. Returns the sequences that have one waiting."""
    balancer.launched(chunks := [chunk for plan in plans for chunk in plan.decode + plan.prefill])
    for each in unread:
        each.unread -= 1
        each.append(0, ())
        if each.finished:
            balancer.remove(each)
    return [chunk.sequence for chunk in chunks if chunk.emits]


def run(balancer, prompt, reply=1):
    """The number of the prompt's tokens that came from the cache."""
    balancer.add(alone := sequence(list(prompt), reply))
    unread = []
    while not alone.finished:
        unread = advance(balancer, balancer.plan(), unread)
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
    count=st.sampled_from([1, 1, 2, 3]),
)
def test_every_request_finishes_and_reads_only_what_its_tokens_wrote(requests, pages, slots, snapshots, budget, count):
    step_tokens, memories = max(budget, 2 * slots), [({}, {}) for _ in range(count)]
    balancer = groups(count, pages, slots, snapshots, budget, step_tokens)
    sequences = [sequence(prompt, reply) for prompt, reply, n in requests for _ in range(n)]
    for each in sequences:
        balancer.add(each)

    unread = []
    while balancer.running or balancer.waiting:
        plans = balancer.plan()
        assert any(plan.prefill or plan.decode for plan in plans) or unread
        for plan, (page_holds, state_holds) in zip(plans, memories, strict=True):
            assert not any(chunk.sequence.unread for chunk in plan.prefill)
            assert sum(chunk.length for chunk in plan.prefill) <= budget
            assert sum(chunk.length for chunk in plan.decode + plan.prefill) <= step_tokens
            for page, new_page, state, new_state in plan.forks:
                page_holds[new_page], state_holds[new_state] = page_holds.get(page), state_holds.get(state)
            for owner, start, end, _, source, target, _ in (chunks := plan.decode + plan.prefill):
                tokens, others = (
                    bytes(owner.tokens) + bytes(owner.unread),
                    [c for c in chunks if c.sequence is not owner],
                )
                assert not (start and snapshots) or state_holds[source] == tokens[:start]
                assert all(target not in (other.source, other.target) for other in others)
                for index, page in enumerate(owner.pages[: -(-end // 128)]):
                    if index * 128 < start:
                        assert page_holds[page] == tokens[: min(start, index * 128 + 128)]
                    if index >= start // 128:
                        page_holds[page] = tokens[: min(end, index * 128 + 128)]
                state_holds[target] = tokens[:end]
        unread = advance(balancer, plans, unread)

    assert [len(each.generated) for each in sequences] == [reply for _, reply, n in requests for _ in range(n)]
    for each in balancer.schedulers:
        assert_nothing_is_held(each.allocator)


def test_decoding_goes_on_during_a_long_prefill():
    balancer, short, long = (
        groups(1, 20, 2, 0, 64, 128),
        sequence([1] * 4, 100),
        sequence([2] * 999, 1),
    )
    balancer.add(short)
    balancer.add(long)
    unread = []
    for _ in range(10):
        unread = advance(balancer, balancer.plan(), unread)
    assert (short.length, long.computed) == (14, 636)


def test_the_least_recently_used_pages_go_first_and_a_prompts_last_before_its_first():
    balancer = groups(1, 7, 1, 0)
    a, b, c, d = ([token] * 257 for token in range(1, 5))
    assert [run(balancer, prompt) for prompt in (a, b, c, a)] == [0, 0, 0, 256]
    assert run(balancer, d[:129]) == 0
    assert [run(balancer, prompt) for prompt in (c, a, b)] == [256, 256, 128]


def test_the_least_recently_used_snapshot_goes_first():
    balancer = groups(1, 20, 1, 2)
    a, b, c = ([token] * 200 for token in range(1, 4))
    assert [run(balancer, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 128, 0, 128, 0]


def test_a_long_reply_keeps_one_snapshot_and_the_prompts():
    balancer, other, prompt = groups(1, 20, 1, 4), [2] * 200, [1] * 200
    run(balancer, other), run(balancer, prompt, reply=1000)
    assert [run(balancer, each) for each in (prompt + [0] * 1000, prompt, other)] == [1152, 128, 128]


def start(balancer, sequences, steps=0):
    """The group of each, after so many steps."""
    for each in sequences:
        balancer.add(each)
    plans, unread = balancer.plan(), []
    for _ in range(steps):
        unread, plans = advance(balancer, plans, unread), balancer.plan()
    advance(balancer, plans, unread)
    return [each.group for each in sequences]


@pytest.mark.parametrize("one_request", [True, False])
def test_sixteen_samples_of_a_cached_prompt_spread_out(one_request):
    balancer, prompt = groups(4, 400, 16), [1] * 1000
    run(balancer, prompt)
    placed = start(balancer, [sequence(prompt if one_request else prompt.copy(), 99) for _ in range(16)], steps=9)
    assert set(placed) == {0, 1, 2, 3}
    assert max(map(placed.count, placed)) <= 6


def test_a_few_samples_share_one_prefill():
    prompt = [1] * 1000
    assert start(groups(4, 400, 16), [sequence(prompt, 9) for _ in range(3)]) == [0, 0, 0]


def test_a_new_prompt_goes_to_the_least_loaded_group():
    balancer = groups(3, 99, 4, budget=9999, step_tokens=9999)
    lengths = [900, 300, 600, 100, 100, 100]
    assert start(balancer, [sequence([at] * length, 9) for at, length in enumerate(lengths)]) == [0, 1, 2, 1, 1, 1]


def test_a_next_turn_goes_to_its_busy_group_unless_the_queue_there_is_long():
    balancer, chats = groups(2, 99, 1), [[token] * 200 for token in (1, 2, 3, 4)]
    assert [run(balancer, chat) for chat in chats] == [0] * 4
    assert start(balancer, [sequence(chats[0] + [5] * 4000, 99)]) == [0]
    assert start(balancer, [sequence([*chats[at], 0], 1) for at in (2, 0)]) == [0, 1]


def test_a_long_prompt_holds_up_no_other_group():
    balancer, long, *short = groups(2, 99, 2, 0, 64, 128), *(sequence([n % 9] * n, 3) for n in (5000, 10, 20, 30, 40))
    assert start(balancer, [long, *short], steps=15) == [0, 1, 1, 1, 1]
    assert [each.finished for each in (long, *short)] == [False, True, True, True, True]

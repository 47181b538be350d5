"""The length of drafts, by the cost of a released model's step and through an engine."""

import types

from minimax_jax.engine.sequence import Chunk
from minimax_jax.engine.speculation.policy import Policy
from minimax_jax.engine.worker.buckets import make_buckets
from tests.engine.speculation.scripting import following, script
from tests.planning.released import M2, M2_EAGLE3, deploy
from tests.support import greedy, random_prompts


def test_drafts_shrink_as_acceptance_falls_and_as_the_batch_grows():
    deployment = deploy(M2, 8, draft=M2_EAGLE3)
    policy = Policy(deployment.model, deployment.proposer, make_buckets(256, 2048, deployment.model.mesh, 3))

    def length(batch, acceptance):
        return policy.choose([types.SimpleNamespace(group=0, acceptance=acceptance, draft=[])] * batch)

    assert [length(1, acceptance) for acceptance in (0.7, 0.2, 0.02)] == [3, 1, 0]
    assert [length(batch, 0.7) for batch in (4, 128, 256)] == [3, 1, 0]

    # One token of a prompt takes a row too, and 65 rows of four tokens are more than any step verifies.
    sequences = [types.SimpleNamespace(group=0, acceptance=0.9, draft=[], drafted=3, slot=slot) for slot in range(65)]
    chunks = [Chunk(each, 5, 6, each.slot < 64, each.slot, each.slot) for each in sequences]
    assert max(chunk.drafts for chunk in policy.plan(chunks, decode=True)[0]) == 1


def test_bad_drafts_stop_being_verified_and_good_ones_are_noticed_again(engine):
    llm, (prompt,) = engine("hybrid", "eagle3-speculators"), random_prompts([10])
    del llm._engine.policy.choose
    llm._engine.launches_past_drafts = False
    expected, before = llm.generate(prompt, greedy(400)), llm.spec_decoding_stats
    assert 0 < before.num_drafts < 30
    script(llm, following(expected, right=lambda position: 3 * (position > 100)))
    assert llm.generate(prompt, greedy(400))[0].outputs == expected[0].outputs
    stats = llm.spec_decoding_stats.since(before)
    assert stats.num_drafts - stats.num_accepted_tokens_per_pos[0] < 30
    assert stats.num_accepted_tokens_per_pos[2] > 30

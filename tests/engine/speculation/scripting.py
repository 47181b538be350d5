"""Drafts of the test's own, put in place of a proposer's after it has run."""

import jax
import numpy as np

from minimax_jax.engine.worker.packing import locate


def script(llm, draft_for):
    """`draft_for(sequence, position)` gives the tokens to follow the one at that position."""
    runner = llm._engine.runner
    real = type(runner).sample

    def sample(chunks, slots, length):
        outputs, latest = real(runner, chunks, slots, length), runner.state.latest
        if not length:
            return outputs
        stored, drafts, positions = np.array(latest.drafts), np.array(outputs.drafts), np.asarray(latest.positions)
        for (chunk, row, _), own in zip(locate(chunks, runner.bucket), slots, strict=True):
            slot = chunk.sequence.group * len(stored) // runner.groups + own
            if chunk.emits:
                tokens = [*draft_for(chunk.sequence, int(positions[slot])), *[-1] * length][:length]
                stored[slot, :length] = drafts[row] = tokens
        runner.state = runner.state._replace(
            latest=latest._replace(drafts=jax.device_put(stored, latest.drafts.sharding))
        )
        return outputs._replace(drafts=drafts)

    runner.sample = sample


def following(results, right=lambda position: 3):
    """Drafts from these results' replies, of which so many tokens are right, and the next is wrong."""
    known = {tuple(each.prompt_token_ids): each.prompt_token_ids + each.outputs[0].token_ids for each in results}

    def draft_for(sequence, position):
        tokens = known[tuple(sequence.prompt)][position + 1 :]
        return [token ^ (place == right(position)) for place, token in enumerate(tokens)]

    return draft_for

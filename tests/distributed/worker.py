"""One of a test's processes. Its arguments are `command`, `script` or `finetune`, and then those of that function."""

import collections
import functools
import json
import sys

import jax
import numpy as np
from jax._src.lib import _jax

from minimax_jax import InputError, SamplingParams, finetune
from minimax_jax.cli import main
from tests.support import greedy, random_prompts, small_llm, token_ids


def use(llm):
    """Every kind of program: prefill, decode, the penalties' history, and the scoring of a prompt."""
    prompts = random_prompts([70, 5, 33])
    params = [greedy(10), greedy(10, repetition_penalty=1.5), SamplingParams(seed=1, max_tokens=10, ignore_eos=True)]
    scored = llm.generate(prompts[1:], greedy(1, prompt_logprobs=1))
    return {
        "best": [list(map(list, each.prompt_logprobs[1:])) for each in scored],
        "tokens": token_ids(llm.generate(prompts, params)),
        "logits": llm.logits(list(range(9)))[:, :8].tolist(),
    }


def script(model, options):
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rpartition("/")[2]]))
    llm = small_llm(model, tensor_parallel_size=None, **json.loads(options))
    held = [shard.data for weight in llm._engine.runner.programs.weights for shard in weight.addressable_shards]
    found = {"bytes": sum(np.asarray(part).nbytes for part in held)}
    try:
        found |= use(llm) | {"drafts": llm.spec_decoding_stats and llm.spec_decoding_stats.num_drafts}
    except InputError as refusal:
        found["refusal"] = str(refusal)
        llm.follow()
    print(
        json.dumps(
            found
            | {"compiled": events["compile_requests_use_cache"] - events["cache_hits"], "hits": events["cache_hits"]}
        )
    )


def train(model, data, output, pause_at, options):
    steps = []

    def progress(step):
        steps.append(step.step)
        if step.step == int(pause_at):
            print("paused", flush=True)
            sys.stdin.read()

    losses = finetune(model, data, output, progress=progress, **json.loads(options)).losses
    print(json.dumps({"steps": steps, "losses": losses}))


if __name__ == "__main__":
    # Gloo would listen at the address of this machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    kind = sys.argv.pop(1)
    main() if kind == "command" else {"script": script, "finetune": train}[kind](*sys.argv[1:])

"""The offline API, with vLLM's names and result shapes."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float32

from minimax_jax.chat.template import Message
from minimax_jax.engine.core import Engine
from minimax_jax.engine.requests import Prompt, Request, Requests
from minimax_jax.engine.sizing import Limits, fit, log_capacity, usable_memory
from minimax_jax.engine.stream import TextStream
from minimax_jax.errors import InputError, check_integer
from minimax_jax.filling import fill_model
from minimax_jax.hosts import join
from minimax_jax.loading import LoadFormat, LoadOptions, choose_kernels, find_tokenizer, open_model
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import RequestOutput
from minimax_jax.params import SamplingParams
from minimax_jax.runtime import enable_compilation_cache, request_memory_pool
from pallas_kernels.dispatch import Kernels

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model behind a continuously batching engine. Use it from one thread at a time.

    Args:
        model: An Orbax folder, a Hugging Face folder or a Hub id.
        revision: For a Hub id: a branch, a tag or a commit. By default "main".
        dtype: "bfloat16", "float16", "float32", or "auto" for the checkpoint's own.
        kv_cache_dtype: The same choices, with "auto" for `dtype`; or "fp8_e4m3fn", "fp8_e4m3fnuz", "fp8_e5m2", or
            "fp8" for the device's own format.
        tensor_parallel_size: The devices that share the model. By default, the most that divide it.
        expert_parallel_size: The ways that experts are split. By default, as many as possible.
        max_model_len: The longest prompt plus reply. By default, what fits.
        max_num_seqs: The most sequences that run at once.
        max_num_batched_tokens: The most prompt tokens in one step.
        gpu_memory_utilization: The share of each GPU's memory to use.
        kv_cache_memory_bytes: The memory for KV pages on each device, in place of what is left.
        enable_prefix_caching: Reuse the work on a prompt's beginning, if an earlier request began the same way.
        max_num_snapshots: The lightning states kept for that. By default half of `max_num_seqs`, and at least 4.
        kernels: "pallas", "xla", or "auto" for Pallas where it works.
        fp8_activations: Round activations to FP8 where they meet weights in FP8 blocks. It costs accuracy.
        load_format: "dummy" makes random weights, for benchmarks. `model` may then be a bare `config.json`.
        seed: Seeds the requests that have no seed of their own.
        coordinator: On several hosts, "HOST:PORT" of process 0. Every process makes the same `LLM`.
        num_processes: The number of those processes.
        process_id: This one's number. Process 0 takes the requests, and the others call `follow`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: DTypeLike = "auto",
        kv_cache_dtype: DTypeLike = "auto",
        tensor_parallel_size: int | None = None,
        expert_parallel_size: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int = 2048,
        gpu_memory_utilization: float = 0.9,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool = True,
        max_num_snapshots: int | None = None,
        kernels: Kernels = "auto",
        fp8_activations: bool = False,
        load_format: LoadFormat = "auto",
        seed: int | None = None,
        coordinator: str | None = None,
        num_processes: int | None = None,
        process_id: int | None = None,
    ) -> None:
        options = LoadOptions(
            revision=revision,
            dtype=dtype,
            tensor_parallel_size=tensor_parallel_size,
            expert_parallel_size=expert_parallel_size,
            kernels=kernels,
            fp8_activations=fp8_activations,
            load_format=load_format,
        )
        limits = Limits(
            kv_cache_dtype=kv_cache_dtype,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            gpu_memory_utilization=gpu_memory_utilization,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            enable_prefix_caching=enable_prefix_caching,
            max_num_snapshots=max_num_snapshots,
        )
        if seed is not None:
            check_integer("seed", seed, least=0)
        pool_fraction = request_memory_pool(gpu_memory_utilization)
        hosts = join(coordinator, num_processes, process_id)
        enable_compilation_cache()

        def memory(module: MiniMax) -> int | None:
            return usable_memory(module, gpu_memory_utilization, pool_fraction)

        with hosts.together():
            checkpoint, module = open_model(model, options, check=lambda module: fit(module, limits, memory(module)))
            hosts.agree(module.mesh, vars(options) | vars(limits) | vars(module.config))
            capacity, tokenizer = fit(module, limits, hosts.least(memory(module))), find_tokenizer(checkpoint)
            self._requests = Requests(module.config.vocab_size, capacity, tokenizer, checkpoint.generation, seed)
            self._request_ids = map(str, itertools.count())
            self._check_before_loading()
            choose_kernels(module, capacity.kv_dtype, capacity, hosts)

            fill_model(module, checkpoint, tokenizer)
            log_capacity(module, limits, capacity, pool_fraction)
            self._engine = Engine(module, tokenizer, capacity, hosts)

    def _check_before_loading(self) -> None:
        """A command that already knows its prompt overrides this, to refuse a bad one before the weights are read."""

    @property
    def max_model_len(self) -> int:
        """The longest prompt plus reply that this engine takes."""
        return self._engine.capacity.max_model_len

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as a `transformers` object."""
        return self._requests.need_tokenizer().pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings in the checkpoint's `generation_config.json`, which apply when a call gives none."""
        return self._requests.default_params()

    def warm_up(self) -> None:
        """Compile every step now, so that no request waits for the compiler. Otherwise each compiles on first use."""
        self._engine.runner.warm_up()

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, so that the next request is computed whole."""
        self._engine.scheduler.allocator.forget_prefixes()

    def follow(self) -> None:
        """In a process other than 0, do this host's share of every step. It returns when process 0 ends."""
        self._engine.runner.follow()

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[RequestOutput]:
        """Continue each prompt, under one `SamplingParams` or one each. All are checked before any runs."""
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._finish(self._requests.completion, prompts, sampling_params)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Write the assistant's next turn in one conversation, or in each of a list of them."""
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        make = functools.partial(self._requests.chat, tools=tools, variables=chat_template_kwargs)
        return self._finish(make, conversations, sampling_params)

    def stream(self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None) -> TextStream:
        """The text of one reply, piece by piece, to a prompt or to a list of messages. Closing it frees the request."""
        return TextStream(self._engine, self._requests.streamed(prompt, sampling_params))

    def logits(self, token_ids: Sequence[int], chunk_size: int | None = None) -> Float32[np.ndarray, "tokens vocab"]:
        """The logits after each token, fed through the cache `chunk_size` at a time. A size of 1 is the decode path."""
        rows: list[np.ndarray] = []
        self._engine.finish([self._requests.scored(token_ids, chunk_size, rows)])
        return np.stack(rows)

    def _finish(self, make: Callable[..., Request], prompts: Sequence[Any], given: Params) -> list[RequestOutput]:
        params = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
        if len(params) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} prompts but {len(params)} SamplingParams. Give one, or one each."
            )
        requests = [make(f"Prompt {index}", prompt, params[index]) for index, prompt in enumerate(prompts)]
        self._engine.finish([sequence for request in requests for sequence in request.sequences])
        return [request.result(next(self._request_ids)) for request in requests]

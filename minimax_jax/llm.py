"""The offline API, with vLLM's names and result shapes."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from convert.io.files import StrPath
from minimax_jax.chat.messages import Message
from minimax_jax.chat.parser import parse_reply
from minimax_jax.chat.template import with_endings
from minimax_jax.chat.turn import Turn
from minimax_jax.config.declaring import takes
from minimax_jax.config.engine import HostOptions, Limits, LoadOptions, RequestOptions, RolloutOptions, SourceOptions
from minimax_jax.config.media import MediaOptions
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.config.speculation import SpeculationOptions
from minimax_jax.config.vllm import VllmOptions
from minimax_jax.distributed import ALONE, join
from minimax_jax.engine.core import Engine
from minimax_jax.engine.requests import Prompt, Request, Requests
from minimax_jax.engine.sizing import log_capacity
from minimax_jax.engine.stream import TextStream
from minimax_jax.errors import InputError, check_choice
from minimax_jax.loading.prepare import PreparedModel, prepare
from minimax_jax.loading.sharing import described, prepare_shared, take_weights
from minimax_jax.loading.tokenizers import read_template
from minimax_jax.model.meshes import own_mesh
from minimax_jax.model.stack import MiniMax
from minimax_jax.outputs import RequestOutput, SpecDecodingStats
from minimax_jax.runtime import enable_compilation_cache, request_memory_pool

Params = SamplingParams | Sequence[SamplingParams] | None

logger = logging.getLogger(__name__)


class LLM:
    """A model behind a continuously batching engine. Use it from one thread at a time."""

    @takes(
        LoadOptions,
        SourceOptions,
        Limits,
        MediaOptions,
        SpeculationOptions,
        RequestOptions,
        RolloutOptions,
        HostOptions,
        VllmOptions,
    )
    @own_mesh()
    def __init__(self, model: StrPath | MiniMax, **options: Any) -> None:
        """`model` is an Orbax folder, a Hugging Face folder, a Hub id, or a loaded model whose weights it shares."""
        loading, limits, seed = LoadOptions.among(options), Limits.among(options), RequestOptions.among(options).seed
        media = MediaOptions.among(options)
        VllmOptions.among(options).log()
        (speculation := SpeculationOptions.among(options)).log()
        pool_fraction = request_memory_pool(limits.gpu_memory_utilization)
        enable_compilation_cache()
        routed_experts, speculative = RolloutOptions.among(options).enable_return_routed_experts, speculation.parse()
        if routed_experts and speculative:
            raise InputError("enable_return_routed_experts does not work with speculative_config. Leave one out.")
        self._hosts = hosts = join(HostOptions() if isinstance(model, MiniMax) else HostOptions.among(options))
        with hosts.together():
            prepared: PreparedModel
            if isinstance(model, MiniMax):
                prepared = prepare_shared(model, options, limits, speculative)
            else:
                files = SourceOptions.among(options)
                prepared = prepare(
                    model, loading, limits, hosts, None, files, speculative, routed_experts=routed_experts
                )
            source, tokenizer, capacity = prepared.source, prepared.tokenizer, prepared.capacity
            assert capacity is not None
            self._requests = Requests(prepared.config, source.generation, capacity, tokenizer, seed, media)
            self._request_ids = map(str, itertools.count())
            prompt_length = self._check_before_loading()

            self._described = prepared.describe()
            module = prepared.load(for_engine=True, compile_ahead=self._compiles_ahead(), prompt_length=prompt_length)
            self._requests.vocabulary = module.vocabulary
            log_capacity(module, limits, capacity, pool_fraction, prepared.proposer)
            self._engine = Engine(module, tokenizer, capacity, hosts, prepared.proposer)

    def _check_before_loading(self) -> int:
        """A command that knows its prompt overrides this, to refuse a bad one early and to give a good one's length."""
        return 0

    def _compiles_ahead(self) -> bool:
        """A CPU compiles a step quickly and a script seldom needs them all, so there each waits for its first use."""
        return jax.default_backend() != "cpu"

    @property
    def max_model_len(self) -> int:
        """The longest prompt plus reply that this engine takes."""
        return self._engine.capacity.max_model_len

    @property
    def spec_decoding_stats(self) -> SpecDecodingStats | None:
        """Since the engine started, or None if it has no `speculative_config`."""
        return copy.deepcopy(self._engine.policy.stats) if self._engine.policy else None

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer, as a `transformers` object."""
        return self._requests.need_tokenizer().pretrained

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings in the checkpoint's `generation_config.json`, which apply when a call gives none."""
        return self._requests.default_params()

    @own_mesh()
    def warm_up(self) -> None:
        """Compile every step now, so that no request waits for the compiler. Otherwise each compiles on first use."""
        self._engine.check_awake()
        self._engine.runner.warm_up()

    def reset_prefix_cache(self) -> None:
        """Forget earlier prompts, so that the next request is computed whole."""
        for scheduler in self._engine.schedulers:
            scheduler.allocator.forget_prefixes()
        self._engine.runner.forget_media()

    @own_mesh()
    def update_weights(self, model: MiniMax) -> None:
        """Go on with this model's weights, from any mesh. Nothing is compiled, and no old prefix stays cached."""
        if self._hosts is not ALONE:
            raise InputError("update_weights is for an LLM on one host. Save the model, and start the hosts again.")
        take_weights(updated := described(self._described), model)
        self._engine.take_weights(updated)

    def sleep(self, level: int = 1) -> None:
        """Give the cache's memory back. The weights stay at either `level`, since a trainer may share them."""
        if level not in (1, 2):
            raise InputError(f"level must be 1 or 2, not {level!r}.")
        self._engine.sleep()

    @own_mesh()
    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take that memory again, unless `tags` leaves out "kv_cache"."""
        for tag in tags or ():
            check_choice("A tag", tag, ("weights", "kv_cache"))
        if tags is None or "kv_cache" in tags:
            self._engine.wake_up()

    def follow(self) -> None:
        """In a process other than 0, do this host's share of every step. It returns when process 0 ends."""
        self._engine.runner.follow()

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: object = True
    ) -> list[RequestOutput]:
        """Continue each prompt, under one `SamplingParams` or one each. All are checked before any runs."""
        prompts = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        return self._finish(self._requests.completion, prompts, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        use_tqdm: object = True,
        chat_template: StrPath | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Write the assistant's next turn in one conversation, or in each of a list of them."""
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        variables = with_endings(chat_template_kwargs or {}, add_generation_prompt, continue_final_message)
        source = None if chat_template is None else read_template(chat_template)
        make = functools.partial(
            self._requests.chat, tools=tools, variables=variables, source=source, settings=mm_processor_kwargs
        )
        return self._finish(make, conversations, sampling_params, use_tqdm)

    def parse_reply(
        self,
        text: str,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The message that `chat` would give, with these arguments, if the model wrote this text."""
        if not isinstance(text, str):
            raise InputError(f"text must be a string, such as an output's `text`, not {type(text).__name__}.")
        template = self._requests.template
        prompt = template.render([{"role": "user", "content": "Hi"}], tools, **chat_template_kwargs or {})
        return parse_reply(Turn.after(prompt, template.format, tools), text)

    def stream(self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None) -> TextStream:
        """The text of one reply, piece by piece, to a prompt or to a list of messages. Closing it frees the request."""
        return TextStream(self._engine, self._requests.streamed(prompt, sampling_params))

    def logits(
        self,
        token_ids: Sequence[int],
        chunk_size: int | None = None,
        *,
        multi_modal_data: Mapping[str, Any] | None = None,
    ) -> Float32[np.ndarray, "tokens vocab"]:
        """The logits after each token, fed through the cache `chunk_size` at a time. A size of 1 is the decode path."""
        rows: list[np.ndarray] = []
        self._engine.finish([self._requests.scored(token_ids, chunk_size, rows, multi_modal_data)])
        return np.stack(rows)

    def _finish(
        self, make: Callable[..., Request], prompts: Sequence[Any], given: Params, use_tqdm: object
    ) -> list[RequestOutput]:
        params = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
        if len(params) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} prompts but {len(params)} SamplingParams. Give one, or one each."
            )
        requests = [make(f"Prompt {index}", prompt, params[index]) for index, prompt in enumerate(prompts)]
        sequences = [sequence for request in requests for sequence in request.sequences]
        before = self.spec_decoding_stats
        self._engine.finish(sequences, show_progress=bool(use_tqdm) and len(sequences) > 1)
        if before and (after := self.spec_decoding_stats):
            logger.info("%s", after.since(before))
        return [request.result(next(self._request_ids)) for request in requests]

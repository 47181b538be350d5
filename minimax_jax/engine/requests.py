"""From what a caller asks for to checked sequences. It needs no weights, so it can refuse before they load."""

import dataclasses
import functools
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convert.config.generation import GenerationConfig
from convert.config.model import ModelConfig
from minimax_jax.chat.control_tokens import unescape
from minimax_jax.chat.formats import detect_format
from minimax_jax.chat.formats.base import PLAIN
from minimax_jax.chat.grammar import FREE, ToolChoice, reply_grammar
from minimax_jax.chat.parser import parse_reply
from minimax_jax.chat.template import ChatTemplate
from minimax_jax.chat.turn import Turn
from minimax_jax.config.media import MediaOptions
from minimax_jax.config.sampling import MOST_BIASED, SamplingParams
from minimax_jax.engine.detokenizer import ReplyText
from minimax_jax.engine.sequence import Sequence
from minimax_jax.engine.sizing import Capacity
from minimax_jax.errors import ContextLengthError, InputError, check_integer, check_token_ids
from minimax_jax.model.vocabulary import Vocabulary
from minimax_jax.multimodal.parts import listed_parts, take_parts, without_marks
from minimax_jax.multimodal.processor import Processor
from minimax_jax.multimodal.segments import Placeholder
from minimax_jax.outputs import RequestMetrics, RequestOutput
from minimax_jax.structured.bad_words import BadWords
from minimax_jax.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minimax_jax.structured.matcher import GrammarCompiler

Prompt = str | Mapping[str, Any]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`. Either mapping may also have `"multi_modal_data"`,
`"mm_processor_kwargs"` and `"cache_salt"`."""


class Encoded(NamedTuple):
    text: str | None
    tokens: Any
    placeholders: list[Placeholder]
    turn: Turn | None = None


class Request(NamedTuple):
    text: str | None
    sequences: list[Sequence]
    """One for each of the `n` completions."""
    turn: Turn | None
    """In a chat, how to read them."""

    def result(self, request_id: str) -> RequestOutput:
        first = self.sequences[0]
        outputs = [sequence.output(index) for index, sequence in enumerate(self.sequences)]
        if turn := self.turn:
            outputs = [dataclasses.replace(output, message=parse_reply(turn, output.text)) for output in outputs]
        metrics = RequestMetrics(
            arrival_time=first.arrival_time,
            first_token_time=min(sequence.first_token_time for sequence in self.sequences),
            finished_time=max(sequence.last_token_time for sequence in self.sequences),
        )
        costs: dict[str, Any] = {"metrics": metrics, "num_cached_tokens": first.cached_tokens}
        return RequestOutput(request_id, self.text, first.prompt, first.prompt_logprobs, outputs, **costs)


class Requests:
    """Makes the requests that one engine can run. Several threads may use it at once."""

    def __init__(
        self,
        config: ModelConfig,
        generation: GenerationConfig,
        capacity: Capacity,
        tokenizer: Tokenizer | None,
        seed: int | None,
        media: MediaOptions,
    ) -> None:
        self._vocab_size, self._generation = config.vocab_size, generation
        self.processor = Processor(config, tokenizer, media, capacity.max_model_len)
        self.vocabulary = Vocabulary(self._vocab_size, self._vocab_size)
        """Loading finds the true one, which grammars need."""
        self._templates = functools.lru_cache(maxsize=4)(self._make_template)
        self._compilers = functools.cache(self._make_compiler)
        self._capacity, self._tokenizer = capacity, tokenizer
        self._seeds, self._seeding = np.random.SeedSequence(seed), threading.Lock()

    def need_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                "This checkpoint has no tokenizer, so it takes and gives only token ids. Add its tokenizer.json."
            )
        return self._tokenizer

    @property
    def template(self) -> ChatTemplate:
        return self._templates(None)

    def grammars(self, turn: Turn | None = None) -> "GrammarCompiler":
        """One takes seconds to make, so plain prompts share that of the model's own chats."""
        own = str(self.need_tokenizer().pretrained.chat_template)
        return self._compilers((turn.format if turn else detect_format(own)).tags)

    def _make_template(self, source: str | None) -> ChatTemplate:
        return ChatTemplate(self.need_tokenizer(), self._capacity.max_model_len, source)

    def _make_compiler(self, tags: tuple[str, ...]) -> "GrammarCompiler":
        from minimax_jax.structured.matcher import GrammarCompiler

        return GrammarCompiler(self.need_tokenizer(), self.vocabulary, tags)

    def default_params(self) -> SamplingParams:
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        return SamplingParams(
            **{name: value for name in names if (value := getattr(self._generation, name)) is not None}
        )

    def chat(
        self,
        name: str,
        messages: Any,
        params: SamplingParams | None,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
        choice: ToolChoice = FREE,
        source: str | None = None,
        settings: Any = None,
    ) -> Request:
        """A request for the assistant's next turn. `source` is a chat template to use in place of the model's."""
        params = self._check_params(params)
        encoded = self.encode_chat(name, messages, tools, variables or {}, source, settings)
        return self._request(name, encoded, params, choice)

    def encode_chat(
        self,
        name: str,
        messages: Any,
        tools: Any,
        variables: Mapping[str, Any],
        source: str | None = None,
        settings: Any = None,
    ) -> Encoded:
        template, (messages, given) = self._templates(source), take_parts(messages)
        self.processor.check(given)
        escaped, parts = without_marks(template.render(messages, tools, **variables), given)
        if len(parts) != len(given):
            raise InputError(
                "This model's chat template drops or repeats an image or a video. Move it to a user message."
            )
        self.need_tokenizer().check_size(name, text := unescape(escaped), self._capacity.max_model_len)
        turn = Turn.after(escaped, template.format, tools)
        if variables.get("continue_final_message"):
            turn = dataclasses.replace(turn, thinking=False)
        return Encoded(text, *self.processor.process(escaped, parts, template.control.encode, settings), turn)

    def completion(self, name: str, prompt: Prompt, params: SamplingParams | None) -> Request:
        """A request to continue a prompt, which errors call `name`."""
        params, fields = self._check_params(params), dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        if not isinstance(salt := fields.pop("cache_salt", ""), str):
            raise InputError(f"The cache_salt of {name} must be a string, not {salt!r:.80}.")
        request = self._request(name, self._encode(name, fields), params)
        for sequence in request.sequences:
            sequence.cache_salt = salt
        return request

    def _request(self, name: str, encoded: Encoded, params: SamplingParams, choice: ToolChoice = FREE) -> Request:
        text, tokens, placeholders, turn = encoded
        tokens, longest = self._check_prompt(name, tokens, room=1), self._capacity.max_model_len
        constraint = self._constraint(turn, params, choice)
        with self._seeding:
            seeds = (self._seeds if params.seed is None else np.random.SeedSequence(params.seed)).spawn(params.n)
        sequences = [
            Sequence(
                tokens=tokens,
                params=params,
                key=seed.generate_state(2),
                max_length=min(len(tokens) + (params.max_tokens or longest), longest),
                max_chunk=longest,
                reply=ReplyText(self._tokenizer, params, turn),
                constraint=constraint and constraint.copy(),
                placeholders=placeholders,
                logprobs=None if params.logprobs is None else [],
                prompt_logprobs=None if params.prompt_logprobs is None or index else [None],
            )
            for index, seed in enumerate(seeds)
        ]
        return Request(text, sequences, turn)

    def _constraint(self, turn: Turn | None, params: SamplingParams, choice: ToolChoice) -> Any:
        grammar = reply_grammar(turn or Turn(PLAIN), params.structured_outputs, choice)
        matcher = grammar and self.grammars(turn).start(grammar, may_stop=not params.ignore_eos)
        words = params.bad_words
        return BadWords(words, self.need_tokenizer(), self._vocab_size, matcher) if words else matcher

    def streamed(self, prompt: Any, params: SamplingParams | None) -> Request:
        """A request of which only the text will be read, for a prompt or a list of messages."""
        self.need_tokenizer()
        request = (self.completion if isinstance(prompt, str | Mapping) else self.chat)("The prompt", prompt, params)
        sequence, *others = request.sequences
        if others or sequence.logprobs is not None or sequence.prompt_logprobs is not None:
            raise InputError("stream gives the text of one reply. For n, logprobs or prompt_logprobs, use generate.")
        return request

    def scored(self, token_ids: Any, chunk_size: int | None, logits: list[np.ndarray], media: Any = None) -> Sequence:
        """A sequence that has no reply, and appends the logits after each of its tokens to `logits`."""
        encoded = self._encode("token_ids", {"prompt_token_ids": token_ids, "multi_modal_data": media})
        tokens, most = self._check_prompt("token_ids", encoded.tokens, room=0), self._capacity.max_num_batched_tokens
        if chunk_size is not None:
            check_integer("chunk_size", chunk_size, least=1)
            if min(chunk_size, len(tokens)) > most:
                raise InputError(f"chunk_size is {chunk_size}, but max_num_batched_tokens is {most}. Raise that too.")
        params = SamplingParams(temperature=0)
        key, reply = np.zeros(2, np.uint32), ReplyText(None, params)
        rest: dict[str, Any] = {"placeholders": encoded.placeholders, "prompt_logits": logits}
        return Sequence(tokens, params, key, len(tokens), chunk_size or most, reply, **rest)

    def _check_params(self, params: SamplingParams | None) -> SamplingParams:
        if params is None:
            return self.default_params()
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {type(params).__name__}.")
        # A copy is checked afresh, and is safe from later changes to the caller's object.
        params = dataclasses.replace(params)
        for field in ("stop_token_ids", "logit_bias"):
            if tokens := list(getattr(params, field)):
                check_token_ids(field, tokens, ndim=1, vocab_size=self._vocab_size)
        if params.min_tokens and len([*self.vocabulary.stop_token_ids, *(params.stop_token_ids or ())]) > MOST_BIASED:
            raise InputError(f"min_tokens can hold back at most {MOST_BIASED} stop tokens. Give fewer.")
        if params.stop and self._tokenizer is None:
            raise InputError("Stop strings need a tokenizer, and this checkpoint has none. Use stop_token_ids.")
        return params

    def _encode(self, name: str, fields: dict[str, Any]) -> Encoded:
        data, settings = fields.pop("multi_modal_data", None), fields.pop("mm_processor_kwargs", None)
        self.processor.check(parts := [] if data is None else listed_parts(data))
        match fields:
            case {"prompt_token_ids": tokens} if len(fields) == 1 and not parts:
                return Encoded(None, tokens, [])
            case {"prompt_token_ids": tokens} if len(fields) == 1:
                tokens = self._check_prompt(name, tokens, room=0)
                return Encoded(None, *self.processor.process(tokens, parts, self.need_tokenizer().encode, settings))
            case {"prompt": str(text)} if len(fields) == 1:
                self.need_tokenizer().check_size(name, text, self._capacity.max_model_len)
                return Encoded(text, *self.processor.process(text, parts, self.need_tokenizer().encode, settings))
        raise InputError(
            f'{name} must be a string, {{"prompt": text}} or {{"prompt_token_ids": ids}}, not {fields!r:.80}.'
        )

    def _check_prompt(self, name: str, prompt: Any, room: int) -> list[int]:
        check_token_ids(name, prompt, ndim=1, vocab_size=self._vocab_size)
        tokens, longest = np.asarray(prompt).tolist(), self._capacity.max_model_len
        if len(tokens) + room > longest:
            raise ContextLengthError(
                f"{name} has {len(tokens)} tokens, but max_model_len is {longest}{', reply included' if room else ''}. "
                "Shorten it or raise max_model_len.",
                tokens=(len(tokens), longest - room),
            )
        return tokens

"""The bodies of chat completions and of completions, with the fields that vLLM and MiniMax's API add."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from minimax_jax.chat.template import with_endings
from minimax_jax.config.sampling import MAX_LOGPROBS, SamplingParams, StructuredOutputsParams
from minimax_jax.server.chat import Chat, Effort, Thinking
from minimax_jax.server.errors import ApiError
from minimax_jax.server.fields import MOST_STOPS, Body, Fields, Json, Messages, Stops, Tools

MOST_CHOICES = 128
Best = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class JsonSchema(Fields):
    harmless = ("name", "description", "strict")
    schema_: Json = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given exactly when the type is "json_schema"')
        return self


class Structured(Fields):
    unsupported = {"structural_tag": None, "whitespace_pattern": None, "disable_additional_properties": False}
    harmless = ("disable_any_whitespace", "disable_fallback")
    json_: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    json_object: bool | None = None


class Reasoning(Fields):
    """As OpenRouter has it."""

    unsupported = {"exclude": False}
    effort: Effort | None = None
    enabled: bool | None = None


class SampledBody(Body):
    """What both routes take."""

    harmless = {"metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id", "cache_control"}
    harmless |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "priority"}
    unsupported = {"use_beam_search": False, "length_penalty": 1, "add_special_tokens": False, "suffix": ""}
    unsupported |= dict.fromkeys(
        ("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs", "logits_processors")
    )
    unsupported |= dict.fromkeys(f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar"))

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: Structured | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    best_of: int | None = None
    stop: Stops | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=MOST_STOPS, fail_fast=True)
    bad_words: Stops | None = None
    logit_bias: Json | None = None
    min_tokens: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def choices(self) -> int:
        return self.n

    def sampling(self, defaults: SamplingParams, **others: Any) -> SamplingParams:
        format, structured = self.response_format, self.structured_outputs
        if self.best_of not in (None, self.n):
            raise ApiError(400, "This server does not implement best_of. Leave it out.", param="best_of")
        if structured and format.type != "text":
            raise ApiError(400, "Give response_format or structured_outputs, and not both.", param="structured_outputs")
        wanted = structured.model_dump(by_alias=True) if structured else {}
        if format.type != "text":
            wanted = {"json": format.json_schema.schema_} if format.json_schema else {"json_object": True}
        enforced = StructuredOutputsParams(**wanted) if wanted else None
        return super().sampling(defaults, structured_outputs=enforced, **others)


class CompletionBody(SampledBody):
    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Best | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        single = isinstance(prompt, str) or (
            isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list)
        )
        return [prompt] if single else prompt

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.max_tokens and not self.echo:
            raise ApiError(400, "max_tokens can be 0 only with echo.", param="max_tokens")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class ChatBody(SampledBody):
    unsupported = {**SampledBody.unsupported, "modalities": ["text"], "verbosity": "medium", "echo": False}
    unsupported |= dict.fromkeys(("audio", "functions", "function_call", "moderation", "chat_template", "documents"))
    unsupported |= {"web_search_options": None, "thinking_token_budget": None, "include_reasoning": True}

    messages: Messages
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Best = 0
    tools: Tools = []
    """As they were sent, because the prompt must keep the order of their keys."""
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    mm_processor_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    thinking: Thinking | bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: Effort | None = None
    reasoning_split: bool | None = None
    """As in MiniMax's API: true adds `reasoning_details`, and false leaves the reasoning in the content."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self

    def chat(self) -> Chat:
        mode, allowed, parallel = self._choice()
        thinking = self.reasoning.enabled if self.thinking is None else self.thinking
        return Chat(
            messages=self.messages,
            tools=[_shown(index, tool) for index, tool in enumerate(self.tools)],
            mode=mode,
            allowed=allowed,
            parallel=parallel and self.parallel_tool_calls,
            thinking=Thinking(type="enabled" if thinking else "disabled") if isinstance(thinking, bool) else thinking,
            effort=self.reasoning_effort or self.reasoning.effort,
            settings=with_endings(self.chat_template_kwargs, self.add_generation_prompt, self.continue_final_message),
            mm_processor_kwargs=self.mm_processor_kwargs,
        )

    def _choice(self) -> tuple[Any, list[str] | None, bool]:
        match self.tool_choice:
            case str(mode):
                return mode, None, True
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
            }:
                return mode, list(map(_name, tools)), True
        return "required", [_name(self.tool_choice)], False


def _name(chosen: Any) -> str:
    match chosen:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ApiError(400, "tool_choice must be a mode, a function or allowed_tools.", param="tool_choice")


def _shown(index: int, tool: Json) -> Json:
    """Without what is not for the model, which a template would write into the prompt."""
    if tool.get("type") != "function" or not isinstance(tool.get("function"), dict):
        raise ApiError(400, f'tools.{index} must have the type "function", and a function.', param="tools")
    function = {key: value for key, value in tool["function"].items() if value is not None and key != "cache_control"}
    return {key: function if key == "function" else value for key, value in tool.items() if key in ("type", "function")}

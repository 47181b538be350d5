"""The bodies of requests. A parameter that is not named here is refused, and a null is the same as leaving one out."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from minimax_jax.config.sampling import MAX_LOGPROBS, SamplingParams
from minimax_jax.server.errors import ApiError

# The engine's thread checks every stop at every token, so one client's long list would slow all the others.
MOST_STOPS = 64
MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS = 128, 20_000, 2048
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Best = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Json = dict[str, Any]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """One key too many is enough to refuse, and each of a million would get its own error."""
        if not isinstance(given, dict):
            return given
        return dict(
            itertools.islice((item for item in given.items() if item[1] is not None), len(cls.model_fields) + 1)
        )


class StreamOptions(Strict):
    include_usage: bool = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    schema_: Json = Field(alias="schema")
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given exactly when the type is "json_schema"')
        return self

    @property
    def enforced(self) -> Json | None:
        return self.json_schema.schema_ if self.json_schema else {"json_object": {"type": "object"}}.get(self.type)


class Name(Strict):
    name: str = Field(pattern=r"""^[^\s<>"'()\\]+$""")
    """The formats have no way to escape the characters that are left out."""


class Function(Name):
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class Tool(Strict):
    type: Literal["function"]
    function: Function


class NamedTool(Strict):
    type: Literal["function"]
    function: Name


class Body(Strict):
    """What both routes take. The sampling fields are those of `SamplingParams`, which checks their values."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat = ResponseFormat()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = None
    stop: list[Stop] | None = Field(None, max_length=MOST_STOPS, fail_fast=True)
    stop_token_ids: list[int] | None = Field(None, max_length=MOST_STOPS, fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    cache_salt: str = Field("", max_length=1024)

    user: str | None = None
    """It labels a request, and by OpenAI's definition changes nothing."""
    logit_bias: Json = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.logit_bias:
            raise ApiError(400, "This server does not implement logit_bias. Leave it out.", param="logit_bias")
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
        return self

    @classmethod
    def checked(cls, given: Json) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error) from None

    @property
    def choices(self) -> int:
        return self.n

    def sampling(self, defaults: SamplingParams, **others: Any) -> SamplingParams:
        names = Body.model_fields.keys() & {field.name for field in dataclasses.fields(defaults)}
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.seed is not None:
            given["seed"] = self.seed % 2**64  # OpenAI's may be negative
        return dataclasses.replace(defaults, **given | others)


class CompletionBody(Body):
    prompt: list[str | Annotated[list[int], Field(fail_fast=True)]] = Field(min_length=1, fail_fast=True)
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Best | None = None
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        single = isinstance(prompt, str) or (
            isinstance(prompt, list) and prompt and not isinstance(prompt[0], str | list)
        )
        return [prompt] if single else prompt

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ApiError(400, "This server does not implement best_of. Leave it out.", param="best_of")
        if not self.max_tokens and not self.echo:
            raise ApiError(400, "max_tokens can be 0 only with echo.", param="max_tokens")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class ChatBody(Body):
    messages: list[Json] = Field(max_length=MOST_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Best = 0
    tools: list[Json] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    """As they were sent, because the prompt must keep the order of their keys."""
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    reasoning_split: bool | None = None
    """As in MiniMax's API: true adds `reasoning_details`, and false leaves the reasoning in the content."""
    store: Literal[False] = False

    @field_validator("tools")
    @classmethod
    def _well_formed(cls, tools: list[Json]) -> list[Json]:
        names = [Tool.model_validate(tool).function.name for tool in tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        return tools

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.must_call and not self.callable:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", param="tool_choice")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable(self) -> list[Function]:
        """The tools that `tool_choice` allows."""
        functions, choice = [Tool.model_validate(tool).function for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            return [function for function in functions if function.name == choice.function.name]
        return [] if choice == "none" else functions


def _explain(error: ValidationError) -> ApiError:
    first = max(error.errors(include_input=False)[:2], key=lambda each: len(each["loc"]))
    # Pydantic's own names for the branches of a union have brackets, and would mean nothing to a client.
    place = ".".join(str(step) for step in first["loc"] if "[" not in str(step) and step not in ("str", "NamedTool"))[
        :200
    ]
    if first["type"] == "extra_forbidden":
        message = f"This server does not implement {place}. Leave it out."
        return ApiError(400, message, param=place, code="unsupported_parameter")
    return ApiError(400, f"{place}: {first['msg'].removeprefix('Value error, ')}.", param=place)

"""What the bodies of all requests have in common. A null is the same as leaving a field out."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from minimax_jax.config.sampling import SamplingParams
from minimax_jax.server.errors import ApiError

# The engine's thread checks every stop at every token, so one client's long list would slow all the others.
MOST_STOPS = 64
MOST_MESSAGES, MOST_TOOLS, MOST_UNKNOWN = 20_000, 2048, 256
Json = dict[str, Any]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=MOST_STOPS, fail_fast=True)
]
Messages = Annotated[list[Json], Field(max_length=MOST_MESSAGES, fail_fast=True)]
Tools = Annotated[list[Json], Field(max_length=MOST_TOOLS, fail_fast=True)]

logger = logging.getLogger(__name__)
_logged: set[str] = set()


class Fields(BaseModel):
    """A field that is neither declared nor listed below is passed over, and named once in the log."""

    model_config = ConfigDict(strict=True)
    harmless: ClassVar[Collection[str]] = ()
    """Fields that cannot change a reply."""
    unsupported: ClassVar[Mapping[str, Any]] = {}
    """Fields that would, each with the one value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _sort_out(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > len(cls.model_fields) + MOST_UNKNOWN:
            raise ApiError(400, f"The request has {len(given)} fields in one object, which is far too many.")
        given = {name: value for name, value in given.items() if value is not None}
        known = {*(field.alias or name for name, field in cls.model_fields.items()), *cls.harmless}
        for name in given.keys() - known:
            if name not in cls.unsupported:
                _log_once(name)
            elif given[name] not in (cls.unsupported[name], []):
                message = f"This server does not implement {name}. Leave it out."
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return given

    @classmethod
    def checked(cls, given: Any, *place: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _explain(error, place) from None


class Body(Fields):
    """A field with the name of one in `SamplingParams` sets that, which checks its value."""

    model: str | None = None
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None

    @property
    def choices(self) -> int:
        """The places that it takes in the queue."""
        return 1

    def sampling(self, defaults: SamplingParams, **others: Any) -> SamplingParams:
        names = type(self).model_fields.keys() & {field.name for field in dataclasses.fields(defaults)}
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.seed is not None:
            given["seed"] = self.seed % 2**64  # OpenAI's may be negative
        return dataclasses.replace(defaults, **given | others)


def _log_once(name: str) -> None:
    if (name := name[:80]) not in _logged and len(_logged) < MOST_UNKNOWN:
        _logged.add(name)
        logger.warning("Requests have the field %a, which this server does not know and passes over.", name)


def _explain(error: ValidationError, outer: tuple[object, ...]) -> ApiError:
    first = max(error.errors(include_input=False)[:2], key=lambda each: len(each["loc"]))
    # Pydantic's own names for the branches of a union would mean nothing to a client.
    steps = [str(step) for step in (*outer, *first["loc"])]
    place = ".".join(
        step for step in steps if "[" not in step and step not in ("str", "bool") and not step[:1].isupper()
    )[:200]
    return ApiError(400, f"{place}: {first['msg'].removeprefix('Value error, ')}.", param=place)

"""How an option is declared: as a field of a dataclass, from which its keyword, its flag and its help all follow."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self, TypeVar, cast

from minimax_jax.errors import InputError, check_integer

Function = TypeVar("Function", bound=Callable[..., Any])


def option(default: Any, help: str, shown: str | None = None, **details: Any) -> Any:
    """`shown` is the default in words. Details are an integer's `least` value, and its flag's `type`."""
    return dataclasses.field(default=default, metadata={"help": help, "shown": shown, **details})


class Options:
    """A group of options. A subclass is a dataclass, and adds any checks beyond those of integers and booleans."""

    title: ClassVar[str]
    """Of its panel in `--help`."""

    def __post_init__(self) -> None:
        for field in fields_of([type(self)]):
            value, least = getattr(self, field.name), field.metadata.get("least")
            if field.type is bool and not isinstance(value, bool):
                raise InputError(f"{field.name} must be True or False, not {value!r}.")
            if least is not None and (value is not None or field.type is int):
                check_integer(field.name, value, least=least)

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """This group, from the keywords of a call that takes others too."""
        return cls(**{field.name: given[field.name] for field in fields_of([cls]) if field.name in given})


def fields_of(groups: Collection[type[Any]], without: Collection[str] = ()) -> list[dataclasses.Field]:
    return [field for group in groups for field in dataclasses.fields(group) if field.name not in without]


def takes(*groups: type[Options], without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Decorate a function so that its `**options` are these and no others, in its signature and its help too."""

    def decorate(function: Function) -> Function:
        fields, own = fields_of(groups, without), inspect.signature(function)
        keywords = [
            inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
            for each in fields
        ]
        signature = own.replace(parameters=[*list(own.parameters.values())[:-1], *keywords])

        @functools.wraps(function)
        def checked(*args: Any, **options: Any) -> Any:
            signature.bind(*args, **options)
            return function(*args, **options)

        lines = [f"    {each.name}: {each.metadata['help']}" for each in fields]
        checked.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
        vars(checked)["__signature__"] = signature
        return cast(Function, checked)

    return decorate

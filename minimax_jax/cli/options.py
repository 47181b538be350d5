"""Flags, made from the groups of options that Python takes as keywords."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any

import typer

from minimax_jax.config.declaring import Options, fields_of
from minimax_jax.config.engine import HostOptions, Limits, LoadOptions, SourceOptions
from minimax_jax.config.media import MediaOptions
from minimax_jax.config.sampling import SamplingParams
from minimax_jax.config.speculation import SpeculationOptions

Given = dict[str, Any]
"""Keywords from flags. One that was left out is absent, so that the library's own default applies."""
Model = Annotated[
    str, typer.Argument(help="An Orbax folder or bucket, a Hugging Face folder or a Hub id.", show_default=False)
]


class Flags:
    """Annotates a command's `Given` parameter. `defaults` and `shown` replace the options' own for this command."""

    def __init__(
        self, *groups: type[Options], without: Collection[str] = (), shown: Mapping[str, str] = {}, **defaults: Any
    ) -> None:
        self.groups, self._without, self._shown, self._defaults = groups, without, shown, defaults

    def parameters(self) -> Iterator[inspect.Parameter]:
        for group in self.groups:
            for field in fields_of([group], self._without):
                default = self._defaults.get(field.name, field.default if field.type is bool else None)
                words = self._shown.get(field.name) or field.metadata["shown"]
                shown = default is not None or words or (field.default is not None and str(field.default))
                flag = typer.Option(help=field.metadata["help"], show_default=shown, rich_help_panel=group.title)
                annotation = Annotated[_flag_type(field), flag]  # type: ignore[valid-type]
                yield inspect.Parameter(
                    field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
                )


def _flag_type(field: dataclasses.Field) -> Any:
    """Choices stay text, so that the option's own check words the error."""
    kind = next((kind for kind in (bool, int, float) if field.type in (kind, kind | None)), str)
    return kind if kind is bool else field.metadata.get("type", kind) | None


# A command runs one reply at a time, and more slots would only take memory from its context.
EngineFlags = Annotated[Given, Flags(LoadOptions, Limits, max_num_seqs=1)]
SourceFlags = Annotated[Given, Flags(SourceOptions, MediaOptions, SpeculationOptions)]
HostFlags = Annotated[Given, Flags(HostOptions)]
_ONLY_IN_PYTHON = ("n", "logprobs", "prompt_logprobs", "skip_special_tokens", "logit_bias", "structured_outputs")
SamplingFlags = Annotated[Given, Flags(SamplingParams, without=_ONLY_IN_PYTHON, max_tokens=1024)]
RevisionFlag = Annotated[Given, Flags(LoadOptions, without=vars(LoadOptions()).keys() - {"revision"})]


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each option of the command's `Flags`, and check their values before the command starts."""
    own = inspect.signature(command).parameters
    groups = {name: flags for name, p in own.items() for flags in typing.get_args(p.annotation) if type(flags) is Flags}
    added = {name: list(flags.parameters()) for name, flags in groups.items()}

    def run(**values: Any) -> None:
        given = {
            name: {p.name: value for p in added[name] if (value := values.pop(p.name)) is not None} for name in added
        }
        for name, flags in groups.items():
            for group in flags.groups:
                group.among(given[name])
        command(**values, **given)

    shown = [p for name, p in own.items() if name not in groups] + [p for each in added.values() for p in each]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {p.name: p.annotation for p in shown}
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])  # type: ignore[attr-defined]
    return run

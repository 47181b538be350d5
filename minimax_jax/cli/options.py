"""The groups of flags that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from minimax_jax.llm import LLM
from minimax_jax.params import SamplingParams

Conversation = list[dict[str, Any]]
Model = Annotated[str, typer.Argument(help="An Orbax folder, a Hugging Face folder or a Hub id.", show_default=False)]


def flag(panel: str, text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=panel)


engine_flag, _sampling, _hosts = (functools.partial(flag, panel) for panel in ("Engine", "Sampling", "Several hosts"))
OWN = "the checkpoint's"
Revision = Annotated[str | None, typer.Option(help="For a Hub id: a branch, a tag or a commit.", show_default="main")]


@dataclass(frozen=True)
class Flags:
    """A flag that is left out is None, so that the library's own default applies."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


@dataclass(frozen=True)
class ModelFlags(Flags):
    revision: Revision = None
    dtype: Annotated[str | None, engine_flag("bfloat16, float16 or float32.", OWN)] = None
    tensor_parallel_size: Annotated[int | None, engine_flag("Devices that share the model.", "all that can")] = None
    expert_parallel_size: Annotated[int | None, engine_flag("Ways to split the experts.", "the most")] = None
    kernels: Annotated[str | None, engine_flag("auto, xla or pallas.", "auto")] = None


@dataclass(frozen=True)
class SizeFlags(ModelFlags):
    kv_cache_dtype: Annotated[str | None, engine_flag("Also fp8, or fp8_e4m3fn, _e4m3fnuz or _e5m2.", "as --dtype")] = (
        None
    )
    max_model_len: Annotated[int | None, engine_flag("Longest prompt plus reply.", "what fits")] = None
    # A command runs one reply at a time, and more slots would only take memory from its context.
    max_num_seqs: Annotated[int, engine_flag("Sequences to reserve state for.", True)] = 1
    max_num_batched_tokens: Annotated[int | None, engine_flag("Prompt tokens in one step.", "2048")] = None
    gpu_memory_utilization: Annotated[float | None, engine_flag("Share of each GPU to use.", "0.9")] = None
    kv_cache_memory_bytes: Annotated[int | None, engine_flag("KV cache on each device.", "what is left")] = None
    enable_prefix_caching: Annotated[bool, engine_flag("Reuse the work on prompts that begin alike.", True)] = True
    max_num_snapshots: Annotated[int | None, engine_flag("Lightning states kept for that.", "half the slots, or 4")] = (
        None
    )
    fp8_activations: Annotated[bool, engine_flag("Multiply FP8-block weights by FP8 activations.")] = False


@dataclass(frozen=True)
class HostFlags(Flags):
    coordinator: Annotated[str | None, _hosts("HOST:PORT of process 0, the same for all.")] = None
    num_processes: Annotated[int | None, _hosts("Processes that share the model.")] = None
    process_id: Annotated[int | None, _hosts("This one's number. Process 0 takes the requests.")] = None


@dataclass(frozen=True)
class EngineFlags(SizeFlags):
    load_format: Annotated[str | None, engine_flag("dummy makes random weights, for benchmarks.", "auto")] = None

    def start(self, model: str, prompt: str | Conversation, sampling: "SamplingFlags", hosts: HostFlags) -> LLM:
        """Load the model, unless it would refuse this request."""

        class CheckedLLM(LLM):
            def _check_before_loading(self) -> None:
                self._requests.streamed(prompt, sampling.over(self.get_default_sampling_params()))

        return CheckedLLM(model, **self.given(), **hosts.given())

    def follow(self, model: str, hosts: HostFlags) -> None:
        """Do the part of a process other than 0, which has no requests of its own."""
        LLM(model, **self.given(), **hosts.given()).follow()


@dataclass(frozen=True)
class SamplingFlags(Flags):
    max_tokens: Annotated[int, _sampling("Longest reply.", True)] = 1024
    temperature: Annotated[float | None, _sampling("0 is greedy.", OWN)] = None
    top_p: Annotated[float | None, _sampling("Keep the best tokens up to this probability.", OWN)] = None
    top_k: Annotated[int | None, _sampling("Keep this many best tokens.", OWN)] = None
    min_p: Annotated[float | None, _sampling("Drop tokens under this share of the best.", OWN)] = None
    repetition_penalty: Annotated[float | None, _sampling("1 is none.", OWN)] = None
    presence_penalty: Annotated[float | None, _sampling("From -2 to 2.")] = None
    frequency_penalty: Annotated[float | None, _sampling("From -2 to 2.")] = None
    seed: Annotated[int | None, _sampling("Makes the draws repeatable.")] = None
    stop: Annotated[list[str] | None, _sampling("Text that ends the reply. Repeat it for several.")] = None
    stop_token_ids: Annotated[list[int] | None, _sampling("A token that ends the reply. Repeat it for several.")] = None
    ignore_eos: Annotated[bool, _sampling("Carry on past the model's stop tokens.")] = False

    def __post_init__(self) -> None:
        # A bad value should not wait for the model to load.
        SamplingParams(**self.given())

    def over(self, defaults: SamplingParams) -> SamplingParams:
        return dataclasses.replace(defaults, **self.given())


def expand_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each field of the command's `Flags` parameters, and hand the command those objects."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if Flags in getattr(p.annotation, "__mro__", ())}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def run(**values: Any) -> None:
        built = {name: groups[name](**{field: values.pop(field) for field in fields[name]}) for name in groups}
        command(**values, **built)

    shown = [p for name, p in own.items() if name not in groups] + [
        p for group in fields.values() for p in group.values()
    ]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {p.name: p.annotation for p in shown}
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])  # type: ignore[attr-defined]
    return run

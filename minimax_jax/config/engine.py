"""The options of `LLM`, and of every command that loads or plans a model."""

import contextlib
import json
import numbers
import os
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from convert.io.files import StrPath
from minimax_jax.config.declaring import Options, option
from minimax_jax.config.dtypes import cache_dtype, model_dtype
from minimax_jax.errors import InputError, check_choice
from pallas_kernels.dispatch import Kernels

LoadFormat = Literal["auto", "dummy"]
KEY_VARIABLE = "MINIMAX_JAX_API_KEY"
PARSERS = {"minimax": "M1", "minimax_m2": "M2", "minimax_m2_append_think": "M2", "minimax_m3": "M3"}
"""The reply format that each of vLLM's parsers reads."""
QUANTIZATIONS = {
    **dict.fromkeys(("fp8", "experts_int8"), ("fp8",)),
    **dict.fromkeys(("awq", "awq_marlin"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin"), ("gptq",)),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("modelopt",)),
    **{method: (method,) for method in ("auto-round", "compressed-tensors", "mxfp8", "quark")},
    "moe_wna16": ("awq", "gptq"),
}
"""The values of `quant_method` that each of vLLM's names stands for."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """What the model is and where it lies."""

    title = "Model"
    revision: str | None = option(None, "For a Hub id: a branch, a tag or a commit.", "main")
    dtype: DTypeLike = option("auto", "bfloat16, float16 or float32.", "the checkpoint's")
    tensor_parallel_size: int | None = option(None, "Devices that share the attention.", "all that can", least=1)
    data_parallel_size: int = option(1, "Groups of that many, each with its own sequences.", least=1)
    expert_parallel_size: int | None = option(None, "Ways to split the experts.", "the most", least=1)
    kernels: Kernels = option("auto", "pallas, xla, or auto for the kernels that suit the device.")
    fp8_activations: bool = option(False, "Multiply FP8-block weights by FP8 activations. It costs accuracy.")
    load_format: LoadFormat = option("auto", "dummy makes random weights, and needs only a config.json.")
    language_model_only: bool = option(False, "Leave M3's vision tower out, and refuse images.")

    def __post_init__(self) -> None:
        super().__post_init__()
        model_dtype(self.dtype, auto=jnp.float32)
        check_choice("kernels", self.kernels, typing.get_args(Kernels))
        check_choice("load_format", self.load_format, typing.get_args(LoadFormat))


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """How an engine takes a checkpoint's files."""

    title = "Files"
    tokenizer: StrPath | None = option(None, "A folder or a Hub id with the tokenizer.", "the model's")
    chat_template: StrPath | None = option(None, "A Jinja template, or its file.", "the tokenizer's")
    download_dir: StrPath | None = option(None, "Where downloads from the Hub go.", "the Hub's cache")
    quantization: str | None = option(None, "fp8 quantizes on loading. awq and the like only confirm.", "as stored")

    def __post_init__(self) -> None:
        if self.quantization is not None:
            check_choice("quantization", self.quantization, QUANTIZATIONS)


@dataclass(frozen=True, kw_only=True)
class Limits(Options):
    """What decides the engine's size."""

    title = "Engine"
    kv_cache_dtype: DTypeLike = option("auto", "Also fp8, or fp8_e4m3fn, fp8_e4m3fnuz or fp8_e5m2.", "as --dtype")
    max_model_len: int | None = option(None, "The longest prompt plus reply.", "what fits", least=1)
    max_num_seqs: int = option(64, "Sequences that run at once in a group.", least=1)
    max_num_batched_tokens: int = option(2048, "Prompt tokens in a group's step.", least=1)
    gpu_memory_utilization: float = option(0.9, "The share of each GPU's memory to use.")
    kv_cache_memory_bytes: int | None = option(None, "KV cache on each device.", "what is left", least=1)
    enable_prefix_caching: bool = option(True, "Reuse the work on prompts that begin alike.")
    max_num_snapshots: int | None = option(None, "Lightning states kept for that.", "half the slots, or 4", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        cache_dtype(self.kv_cache_dtype, auto=jnp.float32)
        share = self.gpu_memory_utilization
        if not isinstance(share, numbers.Real) or not 0 < share <= 1:
            raise InputError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")
        if self.max_num_snapshots and not self.enable_prefix_caching:
            raise InputError("max_num_snapshots is for prefix caching, which is off. Leave one of the two options out.")


@dataclass(frozen=True, kw_only=True)
class RequestOptions(Options):
    title = "Requests"
    seed: int | None = option(None, "Seeds the requests that have no seed of their own.", least=0)


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(Options):
    title = "Rollouts"
    enable_return_routed_experts: bool = option(False, "Give each output the experts that its tokens chose.")


@dataclass(frozen=True, kw_only=True)
class HostOptions(Options):
    title = "Several hosts"
    coordinator: str | None = option(None, "HOST:PORT of process 0, the same for all.")
    num_processes: int | None = option(None, "Processes that share the model.", least=1)
    process_id: int | None = option(None, "This one's number. Process 0 takes the requests.", least=0)


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options):
    title = "Server"
    host: str = option("127.0.0.1", "The address to listen at.")
    port: int = option(8000, "0 takes any that is free.")
    api_key: Sequence[str] = option((), "Ask clients for this key. May repeat.", f"${KEY_VARIABLE}", type=list[str])
    allowed_origins: Sequence[str] = option((), "Web pages that may use it. May repeat.", "none", type=list[str])
    allowed_hosts: Sequence[str] = option((), "Other names for its loopback address.", "none", type=list[str])
    served_model_name: str | None = option(None, "The model's name.", "MODEL")
    max_queued: int = option(1024, "Sequences that may wait, beyond those that can run.", least=0)
    max_request_bytes: int = option(2**25, "The largest request.", least=1)
    client_timeout: int = option(20, "Seconds for which a client may stop sending or reading.", least=1)
    ping_interval: int = option(10, "Seconds of silence in a stream before a keep-alive event.", least=1)
    reasoning_split: bool = option(True, "Take a chat completion's reasoning out of its content.")
    default_chat_template_kwargs: str = option("{}", "A JSON object of settings for every chat.")
    tool_call_parser: str | None = option(None, "vLLM's name for the format, which is only checked.")
    reasoning_parser: str | None = option(None, "The same. minimax_m2_append_think is --no-reasoning-split.")
    enable_auto_tool_choice: bool = option(False, "Not needed, since it always holds.")
    disable_log_requests: bool = option(False, "Leave out the log's line for each request.")
    disable_log_stats: bool = option(False, "Leave out its periodic line.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.chat_template_kwargs, dict):
            raise InputError("--default-chat-template-kwargs must be a JSON object.")
        for name in ("tool_call_parser", "reasoning_parser"):
            if (parser := getattr(self, name)) is not None:
                check_choice(name, parser, PARSERS)
        if "" in self.api_key:
            raise InputError("--api-key is empty. Give a key, or leave the flag out to ask for none.")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/\sA-Z]+", origin):
                raise InputError(
                    f"--allowed-origins takes * or an origin as browsers send it, such as http://localhost:3000, with "
                    f"no path and in lower case. It cannot be {origin!r}."
                )

    @property
    def chat_template_kwargs(self) -> typing.Any:
        with contextlib.suppress(ValueError):
            return json.loads(self.default_chat_template_kwargs)

    @property
    def splits_reasoning(self) -> bool:
        return self.reasoning_split and self.reasoning_parser != "minimax_m2_append_think"

    @property
    def keys(self) -> list[str]:
        """The variable holds one key. Typer would split it at any space, and so accept each part."""
        return [key for key in self.api_key or [os.environ.get(KEY_VARIABLE, "")] if key]

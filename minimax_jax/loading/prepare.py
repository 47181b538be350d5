"""From a checkpoint and the options to a sharded model."""

import contextlib
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import jax
from flax import nnx
from jax.sharding import Mesh

from convert import CheckpointError, ModelConfig
from convert.checkpoint import Checkpoint, inspect_checkpoint, place_of
from convert.hf.repository import downloading_to
from convert.io.files import StrPath, read_file
from convert.metadata import open_metadata
from convert.tensors.forms import FP8_SCALE
from convert.tensors.repacking import Repacking
from convert.tensors.specs import BYTE, TensorSpec
from convert.tensors.vision import vision_tensors
from minimax_jax.config.declaring import takes
from minimax_jax.config.dtypes import model_dtype
from minimax_jax.config.engine import QUANTIZATIONS, Limits, LoadOptions, SourceOptions
from minimax_jax.config.speculation import SpeculativeConfig
from minimax_jax.distributed import ALONE, Hosts
from minimax_jax.engine.sizing import Capacity, fit, usable_memory
from minimax_jax.engine.speculation.proposer import Proposer
from minimax_jax.engine.worker.programs import Programs
from minimax_jax.errors import InputError
from minimax_jax.loading.dummy import RandomWeights
from minimax_jax.loading.kernels import choose_kernels, for_device
from minimax_jax.loading.speculation import Speculation, prepare_speculation
from minimax_jax.loading.tokenizers import choose_tokenizer
from minimax_jax.loading.weights import Source, load_weights, stop_tokens
from minimax_jax.model.meshes import mesh_like, own_mesh
from minimax_jax.model.origin import Origin
from minimax_jax.model.sharding import AnyMesh, make_mesh
from minimax_jax.model.stack import MiniMax
from minimax_jax.model.weights import Blueprint, named_weights
from minimax_jax.runtime import request_memory_pool
from minimax_jax.tokenizer import Tokenizer
from pallas_kernels import dispatch

_AS_STORED = SourceOptions()

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedModel:
    """A model of which no weight has been downloaded or read. `dataclasses.replace` gives it other settings."""

    source: Source
    options: LoadOptions
    limits: Limits | None = None
    """Those of its engine, if it is to have one."""
    hosts: Hosts = ALONE
    layers: int | None = None
    """The number of first layers to keep. The config keeps the full depth."""
    tokenizer: Tokenizer | None = None
    speculation: Speculation | None = None
    origin: Origin = Origin()  # noqa: RUF009
    routed_experts: bool = False
    """Whether its engine is to return them."""
    mesh: Mesh | None = None
    """If the options do not make it."""

    @property
    def config(self) -> ModelConfig:
        return _as_loaded(self.source.config, self.options)

    def on(self, mesh: Mesh | None) -> Self:
        """On a caller's mesh, if there is one."""
        if mesh is None:
            return self
        if self.options.tensor_parallel_size or self.options.data_parallel_size > 1:
            raise InputError("mesh takes the place of tensor_parallel_size and data_parallel_size. Leave those out.")
        return replace(self, mesh=mesh_like(self.source.config, mesh, self.options.expert_parallel_size))

    @property
    def resident_bytes(self) -> int:
        """Those of its weights that are on each device already."""
        return 0

    def describe(self) -> MiniMax:
        """A new one each time, for the caller to fill or change."""
        return jax.tree.map(lambda array: array, self._description)

    @functools.cached_property
    def _description(self) -> MiniMax:
        config, tensors, options = self.source.config, self.source.tensors, self.options
        mesh = self.mesh or make_mesh(
            config, options.tensor_parallel_size, options.expert_parallel_size, None, options.data_parallel_size
        )
        model = describe_model(config, tensors, mesh, options)
        if unread := sorted(Repacking(config, tensors).tensors.keys() - named_weights(model).keys()):
            raise CheckpointError(f"The checkpoint holds {unread[0]}, which this model has no use for.")
        model.origin = self.origin
        if self.layers:
            model.layers = nnx.List(list(model.layers)[: self.layers])
        return model

    @functools.cached_property
    def capacity(self) -> Capacity | None:
        """What the engine holds, given the memory that is free when this is first asked."""
        if self.limits is None:
            return None
        model = self.describe()
        drafting: dict[str, Any] = {"speculative_config": self.speculation and self.speculation.settings}
        drafting |= {"enable_return_routed_experts": self.routed_experts}
        self.hosts.agree(model.mesh, vars(self.options) | vars(self.limits) | vars(model.config) | drafting)
        share = self.limits.gpu_memory_utilization
        memory = self.hosts.least(usable_memory(model, share, request_memory_pool(share)))
        capacity = fit(model, self.limits, memory and memory + self.resident_bytes, self.proposer)
        return replace(capacity, routed_experts=self.routed_experts)

    @functools.cached_property
    def proposer(self) -> Proposer | None:
        """It is only described until `load` has run."""
        return self.speculation.describe(self.describe()) if self.speculation else None

    def load(self, *, for_engine: bool = False, compile_ahead: bool = False, prompt_length: int = 0) -> MiniMax:
        """While the weights are downloaded and read, it compiles the engine's steps.

        With `compile_ahead` that is all of them, and otherwise only the first of a prompt of this length, if any.
        """
        model, capacity, proposer = self.describe(), self.capacity, self.proposer
        choose_kernels(model, capacity, self.hosts, proposer)
        with contextlib.ExitStack() as meanwhile:
            if capacity and (compile_ahead or prompt_length):
                programs = Programs(model, capacity, proposer)
                meanwhile.enter_context(programs.compiling(None if compile_ahead else prompt_length))
            if self.speculation and proposer:
                self.speculation.load(proposer, model)
            self._fill(model, for_engine)
        return model

    def _fill(self, model: MiniMax, for_engine: bool) -> None:
        if isinstance(self.source, Checkpoint):
            self.source.download()
        load_weights(model, self.source, self.tokenizer, for_engine=for_engine)


def prepare(
    path: StrPath,
    options: LoadOptions,
    limits: Limits | None = None,
    hosts: Hosts = ALONE,
    layers: int | None = None,
    files: SourceOptions = _AS_STORED,
    speculative: SpeculativeConfig | None = None,
    *,
    routed_experts: bool = False,
    mesh: Mesh | None = None,
) -> PreparedModel:
    """Check a checkpoint against the options, and size its engine if `limits` are given, from headers alone."""
    # Neither can be set once JAX has started, and only then is it known whether there is a GPU.
    if limits:
        request_memory_pool(limits.gpu_memory_utilization)
    if options.kernels == "pallas":
        dispatch.make_room_for_the_interpreter()
    options = for_device(options, jax.devices()[0].device_kind)

    def check(source: Source, hosts: Hosts = ALONE, *rest: Any) -> PreparedModel:
        prepared = PreparedModel(_as_named(source, files.quantization), options, limits, hosts, layers, *rest).on(mesh)
        _ = prepared.capacity or prepared.describe()
        return prepared

    source: Source
    with downloading_to(files.download_dir):
        if options.load_format == "dummy":
            source = RandomWeights(**vars(open_metadata(path, options.revision)))
        else:
            # A Hub id's config alone may show that the options cannot work.
            source = inspect_checkpoint(path, options.revision, lambda config: check(RandomWeights.of(config)))
        tokenizer, real = choose_tokenizer(source, files), isinstance(source, Checkpoint)
        speculation = prepare_speculation(speculative, path, options.revision, source.config, needs_weights=real)
    if source.config.name_prefix and not (source.config.vision or options.language_model_only):
        logger.warning("This M3 will take only text. %s", source.config.no_vision)
    if files.quantization == "experts_int8":
        logger.warning("experts_int8 is taken as fp8: experts and projections get 8 bits, in FP8 blocks and not int8.")
    if (stop := max(stop_tokens(source, tokenizer), default=0)) >= source.config.vocab_size:
        raise CheckpointError(
            f"The stop token {stop} is outside the model's {source.config.vocab_size} ids. "
            "Check that generation_config.json and the tokenizer belong to this model."
        )
    return check(source, hosts, tokenizer, speculation, _origin(path, source), routed_experts)


def _origin(path: StrPath, source: Source) -> Origin:
    if isinstance(source, Checkpoint):
        return Origin(source.folder, place_of(path, source.folder))
    return Origin(source.folder) if source.folder else Origin(config=read_file(Path(path).expanduser()))


def _as_named(source: Source, quantization: str | None) -> Source:
    """vLLM's names for a method only confirm the checkpoint's, but FP8 can be made on loading."""
    stored = source.config.quantization and source.config.quantization.method
    if quantization is None or stored in QUANTIZATIONS[quantization]:
        return source
    if "fp8" in QUANTIZATIONS[quantization]:
        return source.quantized()
    found = f"was quantized by {stored}" if stored else "is not quantized"
    raise InputError(f"quantization is {quantization}, but the checkpoint {found}. Leave quantization out.")


def _as_loaded(config: ModelConfig, options: LoadOptions) -> ModelConfig:
    if options.language_model_only and config.vision:
        return replace(config, vision=None, no_vision="language_model_only has left its vision tower out.")
    return config


@takes(LoadOptions)
@own_mesh()
def load(path: StrPath, *, mesh: Mesh | None = None, **options: Any) -> MiniMax:
    """Load an Orbax folder, a Hugging Face folder or a Hub id as a Flax module. Each device reads only its slice."""
    return prepare(path, LoadOptions(**options), mesh=mesh).load()


def describe_model(
    config: ModelConfig, tensors: Mapping[str, TensorSpec], mesh: AnyMesh, options: LoadOptions
) -> MiniMax:
    """The model with a shape, dtype and sharding in place of each weight: enough to size it and to compile it."""
    config = _as_loaded(config, options)
    tensors = Repacking(config, tensors).tensors | vision_tensors(config)
    fp8_scales = {spec.dtype for name, spec in tensors.items() if name.endswith(FP8_SCALE)}
    if options.fp8_activations and (BYTE in fp8_scales or not fp8_scales):
        raise InputError(
            "fp8_activations needs weights in FP8 blocks, and this model has none. Leave it out, or convert a "
            "bfloat16 checkpoint with --quantize fp8."
        )
    dtype = model_dtype(options.dtype, auto=tensors["embed_tokens.weight"].dtype)
    return MiniMax(Blueprint(config, tensors, cast(Mesh, mesh), dtype, options.kernels, options.fp8_activations))

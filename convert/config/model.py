"""The settings that make one model definition into a particular MiniMax model."""

from dataclasses import dataclass, field
from typing import Literal

from convert.config.quantization.scheme import Quantization

Mixer = Literal["lightning", "softmax", "sparse"]


@dataclass(frozen=True)
class Residual:
    """A sublayer's output is `alpha * residual + beta * f(h)`."""

    alpha: float = 1.0
    beta: float = 1.0


@dataclass(frozen=True)
class ClampedSwiGLU:
    """`g = min(gate, limit); (clip(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`."""

    alpha: float
    limit: float


@dataclass(frozen=True, kw_only=True)
class SparseConfig:
    """Each KV group attends to its `top_blocks` best blocks of positions, which include the forced ones."""

    index_dim: int
    block_size: int
    top_blocks: int
    init_blocks: int
    """Blocks at the start of the sequence that are always chosen."""
    local_blocks: int
    """Blocks up to and including the query's own that are always chosen."""


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    hidden_size: int
    num_layers: int
    num_heads: int
    mlp_width: int
    projector_width: int
    norm_eps: float
    rope_theta: float
    segment_pairs: int
    """The pairs of a video's frames that attend to each other."""
    image_token: int
    video_token: int
    resize_rule: Literal["m3", "m3.1"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Everything that the maths depends on, whichever way `config.json` spelled it."""

    vocab_size: int
    hidden_size: int
    mixers: tuple[Mixer, ...]
    """One entry per layer."""
    norm_eps: float
    tied_embeddings: bool
    max_positions: int | None
    """The longest context that the model claims. It is a limit, and never the size of anything."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    rope_theta: float
    qk_norm: Literal["none", "projection", "head"]
    """With "projection", one norm spans all query heads and one all key heads. With "head", each has its own."""

    post_norm: bool
    """Whether the residual is the norm's output instead of its input."""
    lightning_residual: Residual
    softmax_residual: Residual
    mlp_residual: Residual

    num_experts: int
    experts_per_token: int
    expert_width: int
    router: Literal["softmax", "sigmoid"]
    router_bias: bool

    quantization: Quantization | None = None
    name_prefix: str = ""
    """What precedes the text model's tensor names, in a checkpoint that also has a vision tower."""

    sparse: SparseConfig | None = None
    norm_offset: float = 0.0
    """Every norm scales by `norm_offset + weight`."""
    clamped_swiglu: ClampedSwiGLU | None = None
    """The activation of every MLP, or None for `silu(gate) * up`."""
    dense_layers: tuple[int, ...] = ()
    """The layers that have one MLP of `dense_width` in place of experts."""
    dense_width: int = 0
    shared_width: int = 0
    """The width of the expert that every token uses, or 0 for none."""
    routed_scale: float = 1.0

    vision: VisionConfig | None = None
    no_vision: str = field(default="Only M3 has a vision tower.", compare=False)
    """Why `vision` is None, if it is."""

    @property
    def num_layers(self) -> int:
        return len(self.mixers)

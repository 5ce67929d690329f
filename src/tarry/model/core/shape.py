"""The dimensions of the backbone, which all methods share."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tarry import limits
from tarry.errors import TarryError
from tarry.settings import Settings, Unused, unused_if


class Shape(Settings):
    vocab_size: PositiveInt
    """Rows of the embedding."""
    width: PositiveInt
    """Size of the residual stream."""
    layers: int = Field(gt=0, le=limits.LAYERS)
    """Blocks with weights of their own."""
    heads: PositiveInt
    """Query heads."""
    kv_heads: PositiveInt
    """Key and value heads; each serves an equal group of query heads."""
    head_size: PositiveInt
    """Channels of a head; width / heads unless given."""
    ffn_width: PositiveInt
    """Hidden size of the feed-forward network."""
    context: PositiveInt
    """The longest text, in tokens, that the model is meant for."""
    tied: bool = False
    """Whether the output head is the embedding."""
    norm_eps: PositiveFloat = 1e-6
    """Added to the mean square in every RMSNorm."""
    qk_norm: bool = True
    """Whether each head's query and key are normalised."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections."""
    output_bias: bool = False
    """A bias on attention's output projection."""
    ffn_bias: bool = False
    """Biases in the feed-forward network."""
    windows: tuple[NonNegativeInt, ...] = ()
    """Per layer, how many positions attention sees; 0, or no list, is all of them."""
    rope_theta: PositiveFloat = 10_000.0
    """Base of the rotary frequencies."""
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    """How the frequencies are stretched for a longer context."""
    rope_factor: PositiveFloat = 1.0
    """How far the rotary frequencies are stretched."""
    rope_ramp: tuple[float, float] = (0.0, 0.0)
    """Where stretching fades in: in wavelengths for llama3, in frequency indices for yarn."""
    rope_amplitude: PositiveFloat = 1.0
    """Scale of rotated queries and keys."""
    rope_divisors: tuple[PositiveFloat, ...] = ()
    """A divisor for each rotary frequency, as in LongRoPE."""
    window_rope_theta: PositiveFloat | None = None
    """If set, layers with a window have this base, and no stretching."""
    nope_layers: tuple[NonNegativeInt, ...] = ()
    """Layers without rotary positions, counting from 0."""
    norms: Literal["pre", "post", "both"] = "pre"
    """Whether attention and the feed-forward network have a norm on their input, their output, or both."""
    qk_norm_over: Literal["head", "projection"] = "head"
    """Whether qk_norm takes each head alone, or all of them together."""
    activation: Literal["silu", "gelu-tanh"] = "silu"
    """The gate of the feed-forward network."""
    embedding_scale: PositiveFloat = 1.0
    """Multiplies the embeddings."""
    attention_scale: PositiveFloat | None = None
    """Multiplies softmax attention's scores, but no other mixer's; by default, one over the root of head_size."""
    residual_scale: PositiveFloat = 1.0
    """Multiplies every update to the residual stream."""
    logit_scale: PositiveFloat = 1.0
    """Multiplies the logits."""
    rope_size: PositiveInt | None = None
    """How many of a head's channels rotate; by default all."""
    rope_share: float = Field(default=1.0, gt=0, le=1)
    """The share of the rotary frequencies that turn; the slowest stand still, as in p-RoPE."""
    attention_cap: PositiveFloat | None = None
    """If set, softmax attention's scores become cap * tanh(score / cap)."""
    logit_cap: PositiveFloat | None = None
    """The same for the logits."""
    attention_gate: bool = False
    """Whether softmax attention's result is multiplied by a sigmoid gate, which the query projection also computes."""
    value_norm: bool = False
    """Whether softmax attention normalises each head's values, with no gain."""
    window_head_size: PositiveInt | None = None
    """If set, the head_size of layers with a window."""
    window_kv_heads: PositiveInt | None = None
    """If set, the kv_heads of layers with a window."""
    keys_as_values: bool = False
    """Whether layers without a window take their values from the key projection."""
    shared_kv_layers: NonNegativeInt = 0
    """This many last layers attend to the keys and values of the last earlier layer with the same window."""
    ffn_widths: tuple[PositiveInt, ...] = ()
    """If given, each layer's ffn_width."""
    kv_cache: Literal["auto", "bfloat16"] = "auto"
    """The type of softmax attention's cached keys and values; auto is the type in which they are computed."""

    @model_validator(mode="before")
    @classmethod
    def _default_head_size(cls, values: dict[str, Any]) -> dict[str, Any]:
        width, heads = values.get("width"), values.get("heads")
        if values.get("head_size") is None and isinstance(width, int) and isinstance(heads, int) and heads > 0:
            if width % heads:
                raise ValueError(f"width {width} is not a multiple of heads {heads}; change one, or set head_size")
            return {**values, "head_size": width // heads}
        return values

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        for name in ("kv_heads", "window_kv_heads"):
            if self.heads % (getattr(self, name) or 1):
                raise ValueError(f"heads {self.heads} is not a multiple of {name} {getattr(self, name)}; change one")
        for name in ("head_size", "rope_size", "window_head_size"):
            if (getattr(self, name) or 0) % 2:
                raise ValueError(
                    f"{name} {getattr(self, name)} is odd, but rotary positions rotate pairs; make it even"
                )
        for name in ("windows", "ffn_widths"):
            if (count := len(getattr(self, name))) not in (0, self.layers):
                raise ValueError(f"{name} has {count} entries; give one for each of {self.layers} layers")
        if self.rotated_size > self.head_size:
            raise ValueError(f"rope_size {self.rope_size} exceeds head_size {self.head_size}; lower it")
        if self.window_head_size and not self.window_rope_theta:
            raise ValueError("window_head_size needs its own rotary frequencies; set window_rope_theta")
        if self.shared_kv_layers and None in map(self.kv_layer, range(self.layers)):
            raise ValueError("shared_kv_layers leaves a layer with no earlier one of the same window; lower it")
        if self.rope_divisors and len(self.rope_divisors) != self.rotated_size // 2:
            raise ValueError(f"rope_divisors has {len(self.rope_divisors)} entries; give {self.rotated_size // 2}")
        if max(self.nope_layers, default=0) >= self.layers:
            raise ValueError(f"nope_layers cannot be {list(self.nope_layers)}; give some of 0 to {self.layers - 1}")
        if self.rope_scaling in ("llama3", "yarn") and self.rope_ramp[0] >= self.rope_ramp[1]:
            raise ValueError(f"{self.rope_scaling} scaling needs a rope_ramp of two rising numbers")
        if self.rope_scaling == "llama3" and self.rope_ramp[0] <= 0:
            raise ValueError("llama3 scaling needs a rope_ramp of wavelengths above 0")
        return self

    @property
    def rotated_size(self) -> int:
        return self.rope_size or self.head_size

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def kv_layer(self, layer: int) -> int | None:
        """The layer whose keys and values this one attends to."""
        owners = self.layers - self.shared_kv_layers
        alike = (other for other in reversed(range(owners)) if self.window(other) == self.window(layer))
        return layer if layer < owners else next(alike, None)

    def of_layer(self, layer: int) -> Self:
        """With the sizes that this layer has of its own."""
        sizes = {"head_size": self.window_head_size, "kv_heads": self.window_kv_heads} if self.window(layer) else {}
        sizes["ffn_width"] = self.ffn_widths[layer] if self.ffn_widths else None
        own = {name: size for name, size in sizes.items() if size}
        return self.model_copy(update=own | {"rope_size": self.rotated_size}) if own else self

    def unlike_layers(self) -> list[str]:
        """The settings in use that most methods cannot take, since they assume that every layer has the same parts."""
        names = "window_head_size", "window_kv_heads", "keys_as_values", "shared_kv_layers", "ffn_widths"
        return [name for name in names if getattr(self, name)]

    def unused(self) -> Unused:
        has_no_window, sizes = not any(self.windows), ("window_head_size", "window_kv_heads")
        return (
            unused_if(self.window_kv_heads == self.kv_heads, "window_kv_heads", because="while it equals kv_heads")
            | unused_if(has_no_window, *sizes, because="unless a layer has a window")
            | unused_if(self.windows and all(self.windows), "keys_as_values", because="when every layer has a window")
            | unused_if(self.ffn_widths, "ffn_width", because="beside ffn_widths")
            | unused_if(not self.qk_norm, "qk_norm_over", because="without qk_norm")
            | unused_if(self.rope_factor == 1, "rope_scaling", "rope_ramp", because="while rope_factor is 1")
            | unused_if(self.rope_scaling == "linear", "rope_ramp", because="under linear scaling")
            | unused_if(self.rope_scaling == "none", "rope_factor", "rope_ramp", because="without rope_scaling")
        )


def _paper_size(width: int, layers: int, ffn_width: int) -> dict[str, Any]:
    """A shape from the SATFormer paper (arXiv 2605.03953)."""
    heads = width // 64
    return {
        "width": width,
        "layers": layers,
        "heads": heads,
        "kv_heads": heads,
        "ffn_width": ffn_width,
        "context": 4096,
        "tied": True,
    }


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"width": 128, "layers": 4, "heads": 4, "kv_heads": 2, "ffn_width": 384, "context": 256},
    "small": {"width": 256, "layers": 8, "heads": 4, "kv_heads": 2, "ffn_width": 768, "context": 512},
    "medium": {"width": 512, "layers": 12, "heads": 8, "kv_heads": 4, "ffn_width": 1536, "context": 1024},
    "130m": _paper_size(768, 11, 3072),
    "340m": _paper_size(1024, 18, 4096),
    "760m": _paper_size(1536, 19, 6144),
    "1.3b": _paper_size(2048, 24, 5632),
}


def size_preset(size: str) -> dict[str, Any]:
    if (preset := SIZES.get(str(size).lower())) is None:
        raise TarryError(f"there is no size {size!r}; choose from {', '.join(SIZES)}")
    return preset

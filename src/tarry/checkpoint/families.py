"""The model families of transformers that the decoder can be, each as a mapping between its config and a Shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tarry.errors import TarryError
from tarry.model.core.shape import Shape

Config = dict[str, Any]

# The parts of a Llama tensor's name, and Tarry's for each. A fused tensor holds the rows of several.
LLAMA_NAMES = {
    "embed_tokens": "embedding",
    "lm_head": "head",
    "layers": "blocks",
    "input_layernorm": "mixer_norm",
    "self_attn": "mixer",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "ffn",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "output",
}
POST_NORM_NAMES = {
    "post_attention_layernorm": "mixer_output_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "ffn_output_norm",
}


@dataclass(frozen=True)
class Family:
    class_name: str
    defaults: Config  # what transformers assumes where config.json is silent
    to_shape: Callable[[Config], Config]  # the settings of Shape that are particular to the family
    to_config: Callable[[Shape], Config]  # the inverse
    names: Mapping[str, str] = field(default_factory=dict)  # where they differ from Llama's
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    norm_offset: float = 0  # A norm's gain is its stored weight plus this.

    def tarry_names(self, stored: str) -> tuple[str, ...]:
        """Tarry's name for a module or a tensor, or the names of all that are fused in it."""
        names = LLAMA_NAMES | dict(self.names)
        parts = [names.get(part, part) for part in stored.removeprefix("model.").split(".")]
        fused = next((part for part in parts if part in self.fused), "")
        return tuple(
            ".".join(member if part == fused else part for part in parts) for member in self.fused.get(fused, [fused])
        )

    def stored_name(self, name: str) -> str:
        names = {own: stored for stored, own in (LLAMA_NAMES | dict(self.names)).items()}
        names |= {member: fused for fused, members in self.fused.items() for member in members}
        parts = name.replace("mixer.output.", "mixer.o_proj.").split(".")
        return "model." * (parts[0] != "head") + ".".join(names.get(part, part) for part in parts)

    def place_in_fused(self, name: str) -> int:
        """Sorting by this puts the members of each fused tensor in their order."""
        places = {member: place for members in self.fused.values() for place, member in enumerate(members)}
        return max(places.get(part, 0) for part in name.split("."))


def _biases(config: Config) -> Config:
    has_bias = config.get("attention_bias", False)
    return {"qkv_bias": has_bias, "output_bias": has_bias}


def _llama(config: Config) -> Config:
    return _biases(config) | {"ffn_bias": config.get("mlp_bias", False)}


def _llama_config(shape: Shape) -> Config:
    return {"attention_bias": shape.qkv_bias, "mlp_bias": shape.ffn_bias}


def _windows(config: Config, slides: Callable[[int], bool]) -> Config:
    """`slides` says whether a layer has the window, if the config has no `layer_types`."""
    if (kinds := config.get("layer_types")) is None:
        sliding = [slides(layer) for layer in range(config["num_hidden_layers"])]
    elif unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise TarryError(f"its layer_types include {unknown.pop()!r}, which Tarry does not have")
    else:
        sliding = [kind == "sliding_attention" for kind in kinds]
    window = config.get("sliding_window")
    return {"windows": [window * has_window for has_window in sliding] if window else []}


def _window_config(shape: Shape) -> Config:
    return {"sliding_window": max(shape.windows, default=0) or None}


def _layer_types_config(shape: Shape) -> Config:
    kinds = ["sliding_attention" if window else "full_attention" for window in shape.windows or [0] * shape.layers]
    return _window_config(shape) | {"use_sliding_window": any(shape.windows), "layer_types": kinds}


def _mistral(config: Config) -> Config:
    return _windows(config, lambda layer: True)


def _qwen_windows(config: Config) -> Config:
    first = config.get("max_window_layers", 28)
    return _windows(config, lambda layer: layer >= first) if config.get("use_sliding_window") else {}


def _smollm3(config: Config) -> Config:
    layers, has_rope = range(config["num_hidden_layers"]), config.get("no_rope_layers")  # 1 there means RoPE.
    interval = config.get("no_rope_layer_interval", 4)
    nope = [layer for layer in layers if not (has_rope[layer] if has_rope else (layer + 1) % interval)]
    windows = _windows(config, lambda layer: bool(config.get("use_sliding_window")) and layer in nope)
    return _llama(config) | windows | {"nope_layers": nope}


def _smollm3_config(shape: Shape) -> Config:
    has_rope = [int(layer not in shape.nope_layers) for layer in range(shape.layers)]
    return _llama_config(shape) | _layer_types_config(shape) | {"no_rope_layers": has_rope}


def _granite(config: Config) -> Config:
    return _llama(config) | {
        "embedding_scale": config.get("embedding_multiplier", 1),
        "attention_scale": config.get("attention_multiplier", 1),
        "residual_scale": config.get("residual_multiplier", 1),
        "logit_scale": 1 / config.get("logits_scaling", 1),
    }


def _granite_config(shape: Shape) -> Config:
    return _llama_config(shape) | {
        "embedding_multiplier": shape.embedding_scale,
        "attention_multiplier": shape.attention_scale or shape.head_size**-0.5,
        "residual_multiplier": shape.residual_scale,
        "logits_scaling": 1 / shape.logit_scale,
    }


def _gemma3(config: Config) -> Config:
    for name in ("final_logit_softcapping", "attn_logit_softcapping"):
        if config.get(name):
            raise TarryError(f"it has {name}, which Tarry does not have")
    local_rope = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
    if local_rope.get("rope_type", "default") != "default":
        raise TarryError("it scales RoPE in its sliding layers, which Tarry does not")
    period = config.get("sliding_window_pattern", 6)
    return (
        _biases(config)
        | _windows(config, lambda layer: (layer + 1) % period > 0)
        | {
            "activation": config["hidden_activation"],
            "norms": "both",
            "qk_norm": True,
            "embedding_scale": config["hidden_size"] ** 0.5,
            "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
            "window_rope_theta": local_rope.get("rope_theta", config.get("rope_local_base_freq", 10_000)),
        }
    )


def _gemma3_config(shape: Shape) -> Config:
    return _layer_types_config(shape) | {
        "sliding_window": max(shape.windows, default=0) or shape.context,  # transformers always builds that mask.
        "attention_bias": shape.qkv_bias,
        "query_pre_attn_scalar": round(shape.attention_scale**-2) if shape.attention_scale else shape.head_size,
        "rope_local_base_freq": shape.window_rope_theta or shape.rope_theta,
    }


_MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}

# By `model_type`. A model exports as the first that has its shape.
FAMILIES = {
    "llama": Family("Llama", {"max_position_embeddings": 2048}, _llama, _llama_config),
    "mistral": Family("Mistral", _MISTRAL_DEFAULTS, _mistral, _window_config),
    "ministral": Family("Ministral", _MISTRAL_DEFAULTS, _mistral, _layer_types_config),
    "qwen2": Family(
        "Qwen2", _QWEN_DEFAULTS, lambda config: _qwen_windows(config) | {"qkv_bias": True}, _layer_types_config
    ),
    "qwen3": Family(
        "Qwen3",
        _QWEN_DEFAULTS | {"head_dim": 128},
        lambda config: _qwen_windows(config) | _biases(config) | {"qk_norm": True},
        lambda shape: _layer_types_config(shape) | {"attention_bias": shape.qkv_bias},
    ),
    "smollm3": Family(
        "SmolLM3",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
        _smollm3,
        _smollm3_config,
    ),
    "phi3": Family(
        "Phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        lambda config: _mistral(config | {"layer_types": None}),
        lambda shape: _window_config(shape) | {"original_max_position_embeddings": shape.context},
        fused={"qkv_proj": ("query", "key", "value"), "gate_up_proj": ("gate", "up")},
    ),
    "olmo2": Family(
        "Olmo2",
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
        lambda config: _biases(config) | {"norms": "post", "qk_norm": True, "qk_norm_over": "projection"},
        lambda shape: {"attention_bias": shape.qkv_bias},
        POST_NORM_NAMES,
    ),
    "granite": Family("Granite", {"max_position_embeddings": 2048}, _granite, _granite_config),
    "gemma3_text": Family(
        "Gemma3",
        {
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "hidden_activation": "gelu_pytorch_tanh",
            "tie_word_embeddings": True,
            "rope_theta": 1e6,
        },
        _gemma3,
        _gemma3_config,
        POST_NORM_NAMES,
        norm_offset=1,
    ),
}

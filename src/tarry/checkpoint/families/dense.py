"""The dense families that are Llama with a few options."""

from tarry.checkpoint.families.family import (
    POST_NORM_NAMES,
    Config,
    Family,
    biases,
    layer_types_config,
    window_config,
    windows,
)
from tarry.model.core.shape import Shape


def llama(config: Config) -> Config:
    return biases(config) | {"ffn_bias": config.get("mlp_bias", False)}


def _llama_config(shape: Shape) -> Config:
    return {"attention_bias": shape.qkv_bias, "mlp_bias": shape.ffn_bias}


def _mistral(config: Config) -> Config:
    return windows(config, lambda layer: True)


def qwen_windows(config: Config) -> Config:
    first = config.get("max_window_layers", 28)
    return windows(config, lambda layer: layer >= first) if config.get("use_sliding_window") else {}


def _smollm3(config: Config) -> Config:
    layers, has_rope = range(config["num_hidden_layers"]), config.get("no_rope_layers")  # 1 there means RoPE.
    interval = config.get("no_rope_layer_interval", 4)
    nope = [layer for layer in layers if not (has_rope[layer] if has_rope else (layer + 1) % interval)]
    sliding = windows(config, lambda layer: bool(config.get("use_sliding_window")) and layer in nope)
    return llama(config) | sliding | {"nope_layers": nope}


def _smollm3_config(shape: Shape) -> Config:
    has_rope = [int(layer not in shape.nope_layers) for layer in range(shape.layers)]
    return _llama_config(shape) | layer_types_config(shape) | {"no_rope_layers": has_rope}


def _phi3_config(shape: Shape) -> Config:
    share = (shape.rope_size + 0.5) / shape.head_size if shape.rope_size else 1.0  # transformers rounds the size down.
    return window_config(shape) | {"original_max_position_embeddings": shape.context, "partial_rotary_factor": share}


def granite(config: Config) -> Config:
    return llama(config) | {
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


_MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
QWEN_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}

FAMILIES = {
    "llama": Family("Llama", {"max_position_embeddings": 2048}, llama, _llama_config),
    "mistral": Family("Mistral", _MISTRAL_DEFAULTS, _mistral, window_config),
    "ministral": Family("Ministral", _MISTRAL_DEFAULTS, _mistral, layer_types_config),
    "qwen2": Family(
        "Qwen2", QWEN_DEFAULTS, lambda config: qwen_windows(config) | {"qkv_bias": True}, layer_types_config
    ),
    "qwen3": Family(
        "Qwen3",
        QWEN_DEFAULTS | {"head_dim": 128},
        lambda config: qwen_windows(config) | biases(config) | {"qk_norm": True},
        lambda shape: layer_types_config(shape) | {"attention_bias": shape.qkv_bias},
    ),
    "smollm3": Family(
        "SmolLM3",
        {"max_position_embeddings": 32_768, "num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
        _smollm3,
        _smollm3_config,
    ),
    "phi3": Family(
        "Phi3",
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
        | {"partial_rotary_factor": 1.0},
        lambda config: _mistral(config | {"layer_types": None}),
        _phi3_config,
        fused={"qkv_proj": ("query", "key", "value"), "gate_up_proj": ("gate", "up")},
    ),
    "olmo2": Family(
        "Olmo2",
        {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
        lambda config: biases(config) | {"norms": "post", "qk_norm": True, "qk_norm_over": "projection"},
        lambda shape: {"attention_bias": shape.qkv_bias},
        POST_NORM_NAMES,
    ),
    "granite": Family("Granite", {"max_position_embeddings": 2048}, granite, _granite_config),
}

"""Reading the configs and weight names of Llama, Qwen2, Qwen3 and Mistral checkpoints."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from tarry.checkpoint.tensors import open_tensors
from tarry.errors import TarryError, first_line
from tarry.files import read_json
from tarry.model.config import ModelConfig

# What transformers assumes where a family's config.json is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32_768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "head_dim": 128},
}

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TARRY_NAMES = {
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


def parse_config(stored: dict[str, Any], path: Path) -> ModelConfig:
    try:
        return ModelConfig.parse("dense", _shape(stored))
    except TarryError as error:
        raise TarryError(f"cannot load {path}: {error}") from error
    except KeyError as error:
        raise TarryError(f"cannot load {path}: it lacks {error}") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise TarryError(f"cannot load {path}: a value is of the wrong kind ({first_line(error)})") from error


def _shape(stored: dict[str, Any]) -> dict[str, Any]:
    family = stored.get("model_type")
    if family not in DEFAULTS:
        raise TarryError(f"its model_type is {family!r}, and Tarry reads {', '.join(DEFAULTS)}")
    config = DEFAULTS[family] | stored
    if config.get("quantization_config"):
        raise TarryError("it has a quantization_config; use the original weights")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise TarryError(f"its hidden_act is {config['hidden_act']!r}, and Tarry has only silu")
    if others := [name for name in config.get("architectures") or [] if not name.endswith(("CausalLM", "Model"))]:
        raise TarryError(f"it is a {others[0]}, and Tarry reads causal language models")

    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    attention_bias = family in ("llama", "qwen3") and config.get("attention_bias", False)
    return {
        "vocab_size": config["vocab_size"],
        "width": config["hidden_size"],
        "layers": config["num_hidden_layers"],
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": head_size,
        "ffn_width": config["intermediate_size"],
        "context": config["max_position_embeddings"],
        "tied": config.get("tie_word_embeddings", False),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "qk_norm": family == "qwen3",
        "qkv_bias": family == "qwen2" or attention_bias,
        "output_bias": attention_bias,
        "ffn_bias": family == "llama" and config.get("mlp_bias", False),
        "windows": _windows(config),
    } | _rope(config, head_size)


def _windows(config: dict[str, Any]) -> list[int]:
    layers = range(config["num_hidden_layers"])
    if config["model_type"] == "mistral" and config.get("layer_types") is None:
        sliding = [True for _ in layers]
    elif config["model_type"] == "llama" or not config.get("use_sliding_window", config["model_type"] == "mistral"):
        return []
    elif (kinds := config.get("layer_types")) is None:
        sliding = [layer >= config.get("max_window_layers", 28) for layer in layers]
    elif unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise TarryError(f"its layer_types include {unknown.pop()!r}, which Tarry does not have")
    else:
        sliding = [kind == "sliding_attention" for kind in kinds]
    window = config.get("sliding_window", 4096)
    return [window * slides for slides in sliding] if window else []


def _rope(config: dict[str, Any], head_size: int) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise TarryError("it has a partial_rotary_factor, and Tarry rotates whole heads")
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.get("rope_theta", config.get("rope_theta", 10_000.0))
    longest = config["max_position_embeddings"]
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", longest)
    scaled = {"rope_theta": theta, "rope_scaling": kind}
    match kind:
        case "default":
            return {"rope_theta": theta}
        case "linear":
            return scaled | {"rope_factor": rope["factor"]}
        case "llama3":
            wavelengths = (original / rope["high_freq_factor"], original / rope["low_freq_factor"])
            return scaled | {"rope_factor": rope["factor"], "rope_ramp": wavelengths}
        case "yarn":
            factor = rope.get("factor") or longest / original
            return scaled | {
                "rope_factor": factor,
                "rope_ramp": _yarn_ramp(rope, theta, original, head_size),
                "rope_amplitude": _yarn_amplitude(rope, factor),
                "context": max(longest, int(original * factor)),
            }
    # dynamic and longrope change the frequencies with the text's length, which no cache can follow.
    raise TarryError(f"its RoPE scaling is {kind!r}, and Tarry has linear, llama3 and yarn")


def _yarn_ramp(rope: dict[str, Any], theta: float, original: int, head_size: int) -> tuple[float, float]:
    """The indices of the frequencies that turn beta_fast and beta_slow times over the original context."""
    start, end = (
        head_size / 2 * math.log(original / (2 * math.pi * turns), theta)
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, head_size - 1)
    return start, end if end != start else end + 0.001


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise TarryError(
            f"{folder} has no model.safetensors; convert other formats first, since loading a pickle can run code"
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise TarryError(f"{index} lists no shards; download it again")
    for name in shards.values():
        if not isinstance(name, str) or not re.fullmatch(r"[^/\\:]*[^/\\:.]", name):
            raise TarryError(f"{index} points to {name!r}, which is not a file of its folder; download it again")
    return [folder / name for name in sorted(set(shards.values()))]


def plan_loading(config: ModelConfig, paths: Sequence[Path]) -> tuple[ModelConfig, Callable[[str], str | None]]:
    """The config that fits the stored tensors, and a function that gives Tarry's name for each, or None to skip it.

    A tied pair may be stored under either name or both, and may even differ. As in transformers, the weights win.
    """
    pair: dict[str, Tensor] = {}
    for path in paths if config.shape.tied else ():
        with open_tensors(path) as file:
            pair |= {name: file.get_tensor(name) for name in {EMBEDDING, HEAD} & set(file.keys())}
    if len(pair) == 2 and not pair[EMBEDDING].equal(pair[HEAD]):
        config = ModelConfig.parse(config.method, config.values(), {"tied": False})
    tied_head = "embedding.weight" if list(pair) == [HEAD] else None

    def tarry_name(stored: str) -> str | None:
        if config.shape.tied and stored == HEAD:
            return tied_head
        if stored.endswith("rotary_emb.inv_freq"):  # It follows from the config.
            return None
        return ".".join(TARRY_NAMES.get(part, part) for part in stored.removeprefix("model.").split("."))

    return config, tarry_name

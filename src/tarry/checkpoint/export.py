"""`tarry.export`: a dense model as a plain checkpoint of whichever family has its shape."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint import format, huggingface
from tarry.checkpoint.greedtok import MARK
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state, scales_of
from tarry.errors import TarryError
from tarry.files import PARTIAL, json_bytes
from tarry.model.core.shape import Shape
from tarry.model.core.weights import dequantize, storage_name

logger = logging.getLogger(__name__)

CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
HF_NAMES = {name: hf_name for hf_name, name in huggingface.TARRY_NAMES.items()}


def export(model: Model, folder: str | Path) -> str:
    """Writes a checkpoint that transformers loads without Tarry. Returns its `model_type`."""
    folder = Path(folder).expanduser()
    if model.config.method != "dense":
        raise TarryError(
            f"transformers has no {model.config.method}, so only a dense or pruned model exports; "
            "load this one there after `import tarry.hf`"
        )
    if folder.is_dir() and any(not entry.name.endswith(PARTIAL) for entry in folder.iterdir()):
        raise TarryError(f"{folder} holds other files; choose a new or empty folder")
    config, tokenizer = _config(model.config.shape), model.tokenizer
    dtype = torch.bfloat16 if model.weights == "bfloat16" else torch.float32
    config |= {"dtype": storage_name(dtype), "bos_token_id": None, "eos_token_id": None}
    if tokenizer is not None:
        config["bos_token_id"] = next(iter(tokenizer.start_ids), None)
        config["eos_token_id"] = sorted(tokenizer.stop_ids) if len(tokenizer.stop_ids) > 1 else tokenizer.end_id
        if MARK in tokenizer.config:
            logger.warning("transformers will split text by the shortest encoding, and not as GreedTok does")
        if config["model_type"] == "qwen2" and "Qwen2" not in tokenizer.config.get("tokenizer_class", "Qwen2"):
            logger.warning("AutoTokenizer gives any qwen2 model Qwen's rules; use PreTrainedTokenizerFast for this one")
    files = {format.CONFIG: json_bytes(config)} | (tokenizer.files if tokenizer else {})
    format.write_folder(folder, files, _tensors(model, dtype))
    return config["model_type"]


def _tensors(model: Model, dtype: torch.dtype) -> dict[str, Tensor]:
    state, tensors = distinct_state(model), {}
    for name, tensor in state.items():
        if not name.endswith(".scales"):
            scales = state.get(scales_of(name))
            parts = name.replace("mixer.output", "mixer.o_proj").split(".")
            hf_name = "model." * (parts[0] != "head") + ".".join(HF_NAMES.get(part, part) for part in parts)
            tensors[hf_name] = dequantize(tensor, scales, dtype)
    return tensors


def _config(shape: Shape) -> dict[str, Any]:
    """The config of the first family whose config reads back as this shape."""
    mismatches, wanted = [], _comparable(shape)
    for family in CLASSES:
        config = _family_config(shape, family)
        read = _comparable(huggingface.parse_config(config, Path(format.CONFIG)).shape)
        mismatches.append([name for name, value in wanted.items() if read[name] != value])
        if not mismatches[-1]:
            return config
    fewest = min(mismatches, key=len)
    raise TarryError(
        f"no family in transformers has this model's {' and '.join(fewest)} with the rest of its shape; "
        "load it there after `import tarry.hf`"
    )


def _comparable(shape: Shape) -> dict[str, Any]:
    ramp = np.array(shape.rope_ramp, np.float32).tolist() if shape.rope_scaling in ("llama3", "yarn") else None
    return dict(shape) | {"windows": shape.windows if any(shape.windows) else (), "rope_ramp": ramp}


def _family_config(shape: Shape, family: str) -> dict[str, Any]:
    config = {
        "architectures": [f"{CLASSES[family]}ForCausalLM"],
        "model_type": family,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.ffn_width,
        "hidden_act": "silu",
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": _rope_scaling(shape),
    }
    window = max(shape.windows, default=0) or None
    if family in ("llama", "qwen3"):
        config["attention_bias"] = shape.qkv_bias
    if family == "llama":
        return config | {"mlp_bias": shape.ffn_bias}
    if family == "mistral":
        return config | {"sliding_window": window}
    kinds = ["sliding_attention" if entry else "full_attention" for entry in shape.windows or [0] * shape.layers]
    return config | {"use_sliding_window": window is not None, "sliding_window": window, "layer_types": kinds}


def _rope_scaling(shape: Shape) -> dict[str, Any] | None:
    scaling, (start, end) = {"rope_type": shape.rope_scaling, "factor": shape.rope_factor}, shape.rope_ramp
    match shape.rope_scaling:
        case "linear":
            return scaling
        case "llama3":
            original = math.ceil(end)
            factors = {"low_freq_factor": original / end, "high_freq_factor": original / max(start, 1e-9)}
            return scaling | factors | {"original_max_position_embeddings": original}
        case "yarn":
            original = max(1, int(shape.context / shape.rope_factor))
            fast, slow = (
                original / (math.tau * shape.rope_theta ** (2 * index / shape.head_size)) for index in (start, end)
            )
            ramp = {"beta_fast": fast, "beta_slow": slow, "truncate": False, "attention_factor": shape.rope_amplitude}
            return scaling | ramp | {"original_max_position_embeddings": original}
    return None

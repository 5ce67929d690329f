"""`tarry.export`: a dense model as a plain checkpoint of whichever family has its shape."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint import format, huggingface
from tarry.checkpoint.families import FAMILIES, Family
from tarry.checkpoint.greedtok import GREEDTOK_KEY
from tarry.checkpoint.loading import AS_STORED, describe_source, load_decoder, model_files
from tarry.checkpoint.model import AnyModel, Model, as_decoder
from tarry.checkpoint.tensors import distinct_state, state_with_matrices
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.files import json_bytes
from tarry.formats.matrix import Matrix, dtype_name
from tarry.model.core.shape import Shape
from tarry.outputs import refuse_other_files

logger = logging.getLogger(__name__)


@with_standard_defaults
def export(model: AnyModel, folder: str | Path) -> str:
    """Writes a checkpoint that transformers loads without Tarry. Returns its `model_type`."""
    with _claim(folder, model.adapter_base) as claimed:
        return _write(as_decoder(model, "export"), claimed)


@with_standard_defaults
def export_saved(source: str, folder: Path, weights: str | None) -> str:
    """Loads a model and exports it. Without `weights`, it writes the narrowest type that rounds nothing."""
    with _claim(folder, model_files(source)) as claimed:
        stored = describe_source(source)
        lossless = "float32" if stored.adapter or stored.narrow_weights else AS_STORED
        model = load_decoder(source, "export", weights=weights or lossless, device="cpu")
        return _write(model, claimed, may_round=weights not in (None, AS_STORED))


@contextmanager
def _claim(path: str | Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """A folder with a config may hold this very export, which `write_once` finds out."""
    with format.claim(path, inputs) as folder:
        refuse_other_files(folder, lambda name: (folder / format.CONFIG).exists())
        yield folder


def _write(model: Model, folder: Path, may_round: bool = True) -> str:
    if model.config.method != "dense":
        raise TarryError(
            f"only a dense or pruned model exports, and this one has {model.config.method}; "
            "load this one there after `import tarry.hf`"
        )
    config, tokenizer = _config(model.config.shape), model.tokenizer
    if model.config.shape.rope_divisors:
        logger.warning("the export has a context of %d, without LongRoPE's extension", model.config.shape.context)
    if model.weight_format.is_quantized:
        logger.warning("transformers has no %s format, so this writes its weights in float32", model.weights)
    dtype = torch.bfloat16 if model.weights == "bfloat16" else torch.float32
    family = FAMILIES[config["model_type"]]
    wider = (
        _as_stored(name, x, family) for name, x in distinct_state(model).items() if x.element_size() > dtype.itemsize
    )
    if not may_round and not all(x.to(dtype).to(x).equal(x) for x in wider):
        dtype = torch.float32  # Tarry saves norms and biases in float32, whatever the matrices are.
    config |= {"dtype": dtype_name(dtype), "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    if tokenizer is not None:
        config["bos_token_id"] = next(iter(tokenizer.start_ids), None)
        config["eos_token_id"] = sorted(tokenizer.stop_ids) if len(tokenizer.stop_ids) > 1 else tokenizer.end_id
        if GREEDTOK_KEY in tokenizer.config:
            logger.warning("transformers will split text by the shortest encoding, and not as GreedTok does")
        if config["model_type"] == "qwen2" and "Qwen2" not in tokenizer.config.get("tokenizer_class", "Qwen2"):
            logger.warning("AutoTokenizer gives any qwen2 model Qwen's rules; use PreTrainedTokenizerFast for this one")
    files = {format.CONFIG: json_bytes(config)} | (tokenizer.files if tokenizer else {})
    format.write_once(folder, files, _tensors(model, family, dtype))
    return config["model_type"]


def _as_stored(name: str, tensor: Tensor, family: Family) -> Tensor:
    return tensor - family.offset_of(name)


def _tensors(model: Model, family: Family, dtype: torch.dtype) -> dict[str, Tensor]:
    state, members = state_with_matrices(model), defaultdict(list)
    for name in sorted(state, key=family.place_in_fused):
        value = state[name]
        tensor = value.dense(dtype) if isinstance(value, Matrix) else _as_stored(name, value, family).to(dtype)
        members[family.stored_name(name)].append(tensor)
    return {name: torch.cat(rows) if len(rows) > 1 else rows[0] for name, rows in members.items()}


def _config(shape: Shape) -> dict[str, Any]:
    """The config of the first family whose config reads back as this shape."""
    mismatches, wanted = [], _comparable(shape)
    for family in ["phi3"] if shape.rope_divisors else [name for name, x in FAMILIES.items() if x.to_config]:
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
    scales = {"attention_scale": shape.attention_scale or shape.head_size**-0.5, "logit_scale": shape.logit_scale}
    return (
        dict(shape)
        | {name: np.float32(scale) for name, scale in scales.items()}
        | {"windows": shape.windows if any(shape.windows) else (), "rope_ramp": ramp, "kv_cache": None}
        | {"window_rope_theta": shape.window_rope_theta if any(shape.windows) else None}
    )


def _family_config(shape: Shape, family: str) -> dict[str, Any]:
    config = {
        "architectures": [f"{FAMILIES[family].class_name}ForCausalLM"],
        "model_type": family,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.ffn_width,
        "hidden_act": "gelu_pytorch_tanh" if shape.activation == "gelu-tanh" else shape.activation,
        "max_position_embeddings": shape.context,
        "tie_word_embeddings": shape.tied,
        "rms_norm_eps": shape.norm_eps,
        "rope_theta": shape.rope_theta,
        "rope_scaling": _rope_scaling(shape),
    }
    return config | cast(Callable[[Shape], Any], FAMILIES[family].to_config)(shape)


def _rope_scaling(shape: Shape) -> dict[str, Any] | None:
    scaling, (start, end) = {"rope_type": shape.rope_scaling, "factor": shape.rope_factor}, shape.rope_ramp
    if shape.rope_divisors:
        factors = dict.fromkeys(("short_factor", "long_factor"), shape.rope_divisors)
        return {"rope_type": "longrope", "factor": 1.0, "attention_factor": shape.rope_amplitude, **factors}
    match shape.rope_scaling:
        case "linear":
            return scaling
        case "llama3":
            original = math.ceil(end)
            bounds = {"low_freq_factor": original / end, "high_freq_factor": original / max(start, 1e-9)}
            return scaling | bounds | {"original_max_position_embeddings": original}
        case "yarn":
            original = max(1, int(shape.context / shape.rope_factor))
            fast, slow = (
                original / (math.tau * shape.rope_theta ** (2 * index / shape.rotated_size)) for index in (start, end)
            )
            ramp = {"beta_fast": fast, "beta_slow": slow, "truncate": False, "attention_factor": shape.rope_amplitude}
            return scaling | ramp | {"original_max_position_embeddings": original}
    return None

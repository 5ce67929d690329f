"""Checks the arguments that a Llama takes in transformers. Any that would change its result is honoured or refused."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import stored_state
from tarry.errors import TarryError
from tarry.formats.matrix import dtype_name
from tarry.interop.cache import TarryCache

IGNORE_INDEX = -100  # A label with this value is not scored.

OUTPUT_OPTIONS = ("return_dict", "output_attentions", "output_hidden_states")
FORWARD_OPTIONS = {*OUTPUT_OPTIONS, "is_causal", "ignore_index", "max_length_q", "max_length_k", "skip_logits"}
# These choose how files are fetched or laid out, and change no weight.
LOADING_OPTIONS = {"trust_remote_code", "low_cpu_mem_usage", "use_safetensors", "weights_only"}
SAVING_OPTIONS = {"max_shard_size", "safe_serialization", "token", "save_peft_format", "save_original_format"}


def refuse(feature: str, remedy: str) -> NoReturn:
    raise TarryError(f"a Tarry model does not support {feature}; {remedy}")


def check_forward_options(options: dict[str, Any]) -> None:
    """Other tensors are a data set's columns, which a Llama ignores too."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in FORWARD_OPTIONS and value is not False and not isinstance(value, Tensor):
            refuse(name, "leave it out")
    if "inputs_embeds" in given:
        refuse("inputs_embeds", "pass input_ids")
    for name in ("output_attentions", "output_hidden_states"):
        if given.get(name):
            refuse(f"{name}, since different tokens run different layers", "use tarry.inspect")
    if given.get("is_causal") is False:
        refuse("is_causal=False", "leave it out")
    if given.get("ignore_index", IGNORE_INDEX) != IGNORE_INDEX:
        refuse("another ignore_index", f"use {IGNORE_INDEX}")
    has_boundaries = any(len(given.get(name, ())) > 2 for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
    if has_boundaries or ("seq_idx" in given and given["seq_idx"].diff().any()):
        refuse("packed rows", "pad the rows instead")


def mask_of_new_tokens(input_ids: Tensor, mask: Tensor | None, cache: TarryCache | None) -> Tensor | None:
    if mask is None:
        return None
    if mask.ndim != 2:
        refuse("an attention_mask that is not 2D", "pass one of shape [batch, time]")
    past, cached = mask[:, : -input_ids.shape[1]], [] if cache is None else cache.token_counts
    if past.shape[1] and not cached:
        refuse("an attention_mask longer than input_ids without a cache", "pass the cache too")
    if past.shape[1] and any(seen < count for seen, count in zip(past.sum(1).tolist(), cached, strict=False)):
        refuse("an attention_mask that hides cached tokens", "start a new cache")
    return mask[:, -input_ids.shape[1] :]


def check_positions(positions: Tensor, input_ids: Tensor, mask: Tensor | None, cache: TarryCache | None) -> None:
    """Only their differences matter. They must count a row's tokens, or its columns, from any start."""
    is_real = (torch.ones_like(input_ids) if mask is None else mask).bool().cpu()
    counts, columns = (cache.token_counts, cache.columns) if cache is not None else ([], 0)
    known, offsets = {} if cache is None else cache.position_offsets, {}
    for row, (given, real) in enumerate(zip(positions.cpu().expand_as(is_real), is_real, strict=True)):
        count, places = counts[row] if counts else 0, real.nonzero()[:, 0]
        by_token, by_column = known.get(row, ({0}, {0}) if count else (set(), set()))
        by_token = by_token | set((given[real] - count - torch.arange(len(places))).tolist())
        by_column = by_column | set((given[real] - columns - places).tolist())
        if len(by_token) > 1 and len(by_column) > 1:
            refuse("position_ids that restart or jump, as in packed rows", "pad the rows, and continue the cache")
        offsets[row] = by_token, by_column
    known.update(offsets)


def check_saving_options(model: Model, options: dict[str, Any]) -> None:
    state = options.pop("state_dict", None)
    for name, value in options.items():
        if name not in SAVING_OPTIONS and value is not None and value is not False:
            refuse(f"{name} while saving", "save, and then upload the folder" if "hub" in name else "leave it out")
    if state is not None:
        state = {name.removeprefix("_orig_mod."): tensor for name, tensor in state.items()}
        if not all(name in state and state[name].to(x).equal(x) for name, x in stored_state(model).items()):
            refuse("saving another state_dict", "call load_state_dict first")


def weights_and_device(options: dict[str, Any]) -> dict[str, Any]:
    """Translates the remaining options of `from_pretrained` for `tarry.load`."""
    dtype, legacy_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    weights, device_map = options.pop("weights", None), options.pop("device_map", None)
    for name, value in options.items():
        is_given = value not in (None, False) or (name == "tie_word_embeddings" and value is False)
        if is_given and name not in LOADING_OPTIONS and not name.startswith("_"):
            refuse(name, "pass weights='int8'" if "quant" in name or "bit" in name else "leave it out")
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) != 1:
        raise TarryError("a Tarry model runs on one device; give a device_map that names only one")
    dtype = dtype or legacy_dtype
    if weights is None and dtype not in (None, "auto"):
        weights = dtype_name(dtype)
    (device,) = devices
    return {"weights": weights, "device": torch.device(device) if isinstance(device, int) else device or "cpu"}

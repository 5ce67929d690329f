"""`tarry.load`. Nothing that it reads can run code."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tarry.checkpoint import format, huggingface
from tarry.checkpoint.hub import locate
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import MismatchError, distinct_state, fill
from tarry.checkpoint.tokenizer import FILES, Tokenizer
from tarry.devices import bfloat16_pays, check_memory, choose_device
from tarry.errors import TarryError
from tarry.files import read_json
from tarry.model.config import ModelConfig
from tarry.model.core.layers import allocate_matrices
from tarry.model.core.weights import FORMATS, WeightFormat
from tarry.settings import flatten

logger = logging.getLogger(__name__)

MODEL_FILES = (format.CONFIG, *FILES, "model*.safetensors", "model.safetensors.index.json")
THRESHOLDS_PREFIX = "depth.dial."  # Calibration fills these tensors.


def load(
    source: str | Path,
    *,
    weights: str | None = None,
    device: str | torch.device = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """A run folder, a checkpoint folder or a hub name, in eval mode.

    `weights` is float32, bfloat16 or int8. A model that was saved as int8 defaults to that; others to bfloat16 on a
    GPU that has it, and to float32 elsewhere. `settings` replace saved ones, such as a loop's `repeats`, if the
    tensors still fit.
    """
    device = choose_device(device)
    if weights and weights not in FORMATS:
        raise TarryError(f"weights cannot be {weights!r}; choose from {', '.join(FORMATS)}")

    config, is_tarry, saved_format = read_config(locate(source, [format.CONFIG]))
    weight_format = FORMATS[weights or saved_format or default_weights(device)]
    model = _uninitialised(config, settings)
    needed = weight_format.dtype.itemsize * sum(weight.numel() for weight in model.parameters())
    check_memory(needed, device, f"{source} in {weight_format.name}", "choose narrower weights or a smaller model")

    # The large download comes only after every check that does not need it.
    folder = locate(source, MODEL_FILES, large=True)
    rename: Callable[[str], str | None] = str
    if not is_tarry:
        paths = huggingface.weight_files(folder)
        matching, rename = huggingface.plan_loading(config, paths)
        if matching != config:
            config, model = matching, _uninitialised(matching, settings)
    elif (folder / format.CHECKPOINT).exists() and not (folder / format.WEIGHTS).exists():
        logger.warning("%s holds an unfinished run; loading its last checkpoint", folder)
        paths, rename = [folder / format.CHECKPOINT], format.name_in_checkpoint
    else:
        paths = [folder / format.WEIGHTS]
    model.tokenizer, saved, config = Tokenizer.read(folder), config, model.config
    _allocate(model, weight_format, device)
    targets = distinct_state(model)
    is_changed = config.calibrated_values() != saved.calibrated_values()
    stale = {name for name in targets if name.startswith(THRESHOLDS_PREFIX) and is_changed}
    fresh = {name: tensor for name, tensor in targets.items() if name not in stale}
    try:
        fill(fresh, paths, partial(_without_thresholds, rename) if stale else rename)
    except MismatchError as error:
        if config == saved:
            raise
        changes = ", ".join(key for key, _ in flatten(settings or {}))
        raise TarryError(f"the saved tensors do not fit a change of {changes}; leave it out, or train again") from error
    if stale:
        logger.warning("the saved thresholds hold only for the saved settings, so this model is not calibrated")
    if (
        model.depth.decides_per_channel
        and (model.default_budget or 1) < 1
        and (device.type != "cpu" or not weight_format.is_quantized)
    ):
        logger.warning("%s is faster only in int8 on a CPU; here, budget 1 is both faster and better", config.method)
    return model.eval()


def _uninitialised(config: ModelConfig, settings: Mapping[str, Any] | None) -> Model:
    with torch.random.fork_rng(devices=[]):
        return Model(ModelConfig.parse(config.method, config.values(), settings or {}))


def _without_thresholds(rename: Callable[[str], str | None], stored: str) -> str | None:
    name = rename(stored)
    return None if name is None or name.startswith(THRESHOLDS_PREFIX) else name


def default_weights(device: torch.device) -> str:
    return "bfloat16" if bfloat16_pays(device) else "float32"


def _allocate(model: Model, weight_format: WeightFormat, device: torch.device) -> None:
    """This comes before any weight is read, so that no wider copy exists. A CPU always computes in float32."""
    allocate_matrices(model.float(), weight_format, device)
    if device.type != "cpu":
        model.to(device, (FORMATS[default_weights(device)] if weight_format.is_quantized else weight_format).dtype)
    if weight_format.is_quantized:
        model.requires_grad_(False)


def read_config(folder: Path) -> tuple[ModelConfig, bool, str | None]:
    """The config, whether the folder is in Tarry's format, and the format of its weights if they are quantized."""
    path = folder / format.CONFIG
    if not path.is_file() and (folder / format.RUN).exists():
        raise TarryError(f"{folder} holds a run that has no model yet; repeat its command to finish it")
    if not path.is_file():
        raise TarryError(f"{folder} has no {format.CONFIG}; give a run folder, a checkpoint folder or a hub name")
    format.check_not_interrupted(folder)
    stored = read_json(path)
    is_tarry = stored.get("model_type") == format.MODEL_TYPE
    quantized = [name for name, x in FORMATS.items() if is_tarry and x.is_quantized and stored.get("weights") == name]
    return (format if is_tarry else huggingface).parse_config(stored, path), is_tarry, next(iter(quantized), None)

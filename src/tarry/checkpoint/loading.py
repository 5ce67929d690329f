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
from tarry.checkpoint.tensors import MisfitError, distinct_state, fill
from tarry.checkpoint.tokenizer import FILES, Tokenizer
from tarry.devices import bfloat16_pays, check_memory, choose_device
from tarry.errors import TarryError
from tarry.files import read_json
from tarry.model.config import ModelConfig
from tarry.model.core.weights import STORAGES, allocate, storage_name
from tarry.settings import flatten

logger = logging.getLogger(__name__)

MODEL_FILES = (format.CONFIG, *FILES, "model*.safetensors", "model.safetensors.index.json")
DIAL = "depth.dial."  # of the tensors that calibration fills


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
    if weights and weights not in STORAGES:
        raise TarryError(f"weights cannot be {weights!r}; choose from {', '.join(STORAGES)}")

    config, ours, int8 = read_config(locate(source, [format.CONFIG]))
    storage = STORAGES[weights or ("int8" if int8 else default_weights(device))]
    model = _unset(config, settings)
    needed = storage.itemsize * sum(weight.numel() for weight in model.parameters())
    check_memory(needed, device, f"{source} in {storage_name(storage)}", "choose narrower weights or a smaller model")

    # Every refusal so far came before this, the large download.
    folder = locate(source, MODEL_FILES, large=True)
    rename: Callable[[str], str | None] = str
    if not ours:
        paths = huggingface.weight_files(folder)
        fitting, rename = huggingface.plan_loading(config, paths)
        if fitting != config:
            config, model = fitting, _unset(fitting, settings)
    elif (folder / format.CHECKPOINT).exists() and not (folder / format.WEIGHTS).exists():
        logger.warning("%s holds an unfinished run; loading its last checkpoint", folder)
        paths, rename = [folder / format.CHECKPOINT], format.name_in_checkpoint
    else:
        paths = [folder / format.WEIGHTS]
    model.tokenizer, saved, config = Tokenizer.read(folder), config, model.config
    _make_room(model, storage, device)
    targets = distinct_state(model)
    stale = {name for name in targets if name.startswith(DIAL) and config != saved}
    fresh = {name: tensor for name, tensor in targets.items() if name not in stale}
    try:
        fill(fresh, paths, partial(_unless_dial, rename) if stale else rename)
    except MisfitError as error:
        if config == saved:
            raise
        changes = ", ".join(key for key, _ in flatten(settings or {}))
        raise TarryError(f"the saved tensors do not fit a change of {changes}; leave it out, or train anew") from error
    if stale:
        logger.warning("the saved thresholds hold only for the saved settings, so this model is not calibrated")
    return model.eval()


def _unset(config: ModelConfig, settings: Mapping[str, Any] | None) -> Model:
    with torch.random.fork_rng(devices=[]):
        return Model(ModelConfig.parse(config.method, config.values(), settings or {}))


def _unless_dial(rename: Callable[[str], str | None], stored: str) -> str | None:
    name = rename(stored)
    return None if name is None or name.startswith(DIAL) else name


def default_weights(device: torch.device) -> str:
    return "bfloat16" if bfloat16_pays(device) else "float32"


def _make_room(model: Model, storage: torch.dtype, device: torch.device) -> None:
    """Before any weight is read, so that a wider copy never exists. A CPU computes in float32 whatever it stores."""
    allocate(model.float(), storage, device)
    if device.type != "cpu":
        model.to(device, storage if storage.is_floating_point else STORAGES[default_weights(device)])
    if storage == torch.int8:
        model.requires_grad_(False)


def read_config(folder: Path) -> tuple[ModelConfig, bool, bool]:
    """The config, whether it is in our format, and whether its weights are int8."""
    path = folder / format.CONFIG
    if not path.is_file() and (folder / format.RUN).exists():
        raise TarryError(f"{folder} holds a run that has no model yet; repeat its command to finish it")
    if not path.is_file():
        raise TarryError(f"{folder} has no {format.CONFIG}; give a run folder, a checkpoint folder or a hub name")
    format.check_not_cut_off(folder)
    stored = read_json(path)
    ours = stored.get("model_type") == format.MODEL_TYPE
    return (format if ours else huggingface).parse_config(stored, path), ours, ours and stored.get("weights") == "int8"

"""`tarry.load`. Nothing that it reads can run code."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from tarry.checkpoint import format, huggingface
from tarry.checkpoint.hub import locate
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state, fill
from tarry.checkpoint.tokenizer import FILES, Tokenizer
from tarry.devices import bfloat16_pays, choose_device
from tarry.errors import TarryError
from tarry.files import read_json
from tarry.model.config import ModelConfig

logger = logging.getLogger(__name__)

WEIGHT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def load(source: str | Path, *, weights: str | None = None, device: str | torch.device = "auto") -> Model:
    """A run folder, a checkpoint folder or a hub name, in eval mode.

    `weights` defaults to bfloat16 on a GPU that has it, and to float32 elsewhere.
    """
    device = choose_device(device)
    weights = weights or ("bfloat16" if bfloat16_pays(device) else "float32")
    if weights not in WEIGHT_TYPES:
        raise TarryError(f"weights cannot be {weights!r}; choose from {', '.join(WEIGHT_TYPES)}")

    config, ours = _read_config(locate(source, [format.CONFIG]))  # a refusal comes before the large download
    folder = locate(source, [format.CONFIG, *FILES, "model*.safetensors", "model.safetensors.index.json"], large=True)
    rename: Callable[[str], str | None] = str
    if not ours:
        paths = huggingface.weight_files(folder)
        config, rename = huggingface.plan_loading(config, paths)
    elif (folder / format.CHECKPOINT).exists() and not (folder / format.WEIGHTS).exists():
        logger.warning("%s holds an unfinished run; loading its last checkpoint", folder)
        paths, rename = [folder / format.CHECKPOINT], format.name_in_checkpoint
    else:
        paths = [folder / format.WEIGHTS]
    with torch.random.fork_rng(devices=[]):
        model = Model(config, Tokenizer.read(folder)).to(device, WEIGHT_TYPES[weights])
    fill(distinct_state(model), paths, rename)
    return model.eval()


def _read_config(folder: Path) -> tuple[ModelConfig, bool]:
    """The config, and whether it is in our format."""
    path = folder / format.CONFIG
    if not path.is_file() and (folder / format.RUN).exists():
        raise TarryError(f"{folder} holds a run that has no model yet; repeat its command to finish it")
    if not path.is_file():
        raise TarryError(f"{folder} has no {format.CONFIG}; give a run folder, a checkpoint folder or a hub name")
    stored = read_json(path)
    ours = stored.get("model_type") == format.MODEL_TYPE
    return (format if ours else huggingface).parse_config(stored, path), ours

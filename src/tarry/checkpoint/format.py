"""Tarry's saved format: config.json, model.safetensors and the tokenizer's files."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from tarry.checkpoint import adapter
from tarry.checkpoint.networks import NETWORKS
from tarry.checkpoint.tensors import open_tensors, stored_state, write_tensors
from tarry.checkpoint.tokenizer import FILES, Tokenizer
from tarry.errors import TarryError
from tarry.files import PARTIAL, atomic_write, json_bytes, make_folder, read_json
from tarry.model.config import ModelConfig
from tarry.model.core.weights import storage_name
from tarry.model.plain.network import Inputs, PlainConfig
from tarry.model.trainable import Trainable

MODEL_TYPE = "tarry"
FORMAT_VERSION = 2  # It differs from format 1 only in int8, whose rows now have a scale for each group of inputs.
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
RUN = "run.json"
CHECKPOINT = "checkpoint.safetensors"  # Only an unfinished run has one.
CHECKPOINT_PREFIX = "model/"  # The weights in a checkpoint have this prefix.


def save(folder: Path, model: Trainable, tokenizer: Tokenizer | None, *, weights: bool = True) -> None:
    description = {"model_type": MODEL_TYPE, "format_version": 1, "method": model.config.method}
    if model.weight_format.is_quantized:  # Other models keep the old number, so that older releases still read them.
        description |= {"format_version": FORMAT_VERSION, "weights": model.weight_format.name}
    if isinstance(model.config, PlainConfig):
        description["inputs"] = model.config.inputs.model_dump()
    files = {CONFIG: json_bytes(description | {"settings": model.config.values()})}
    files |= tokenizer.files if tokenizer else {}
    write_folder(folder, files, stored_state(model) if weights else None)


def write_folder(folder: Path, files: Mapping[str, bytes], tensors: Mapping[str, Tensor] | None) -> None:
    """Nothing in the folder is replaced until every new file is whole. The config is written and moved last."""
    for place in {folder, *((folder / name).parent for name in files)}:
        make_folder(place)
    with ExitStack() as pending:
        partials = {name: pending.enter_context(atomic_write(folder / name)) for name in files}
        if tensors is not None:
            partials[CONFIG].unlink(missing_ok=True)  # A killed save may have left it.
            write_tensors(pending.enter_context(atomic_write(folder / WEIGHTS)), tensors)
        for name in reversed(partials):
            partials[name].write_bytes(files[name])
    for name in set(FILES) - set(files):  # An earlier model's tokenizer would be read as this one's.
        (folder / name).unlink(missing_ok=True)


def check_not_interrupted(folder: Path) -> None:
    """A kill between the moves of `write_folder` leaves one model's weights beside another's description."""
    pending = {name: folder / (name + PARTIAL) for name in (CONFIG, WEIGHTS, *FILES)}
    if pending[CONFIG].exists() and not pending.pop(WEIGHTS).exists():
        for name, path in pending.items():
            with suppress(OSError):  # The file has already been moved.
                if path.read_bytes() not in (b"", (folder / name).read_bytes()):
                    raise TarryError(
                        f"a save in {folder} was cut off; to finish it, take {PARTIAL} off the files' names"
                    )


def check_replaceable(folder: Path, model: Trainable) -> None:
    is_tarry = (folder / CONFIG).exists() and read_json(folder / CONFIG).get("model_type") == MODEL_TYPE
    if not is_tarry and (taken := [name for name in (CONFIG, WEIGHTS, *FILES) if (folder / name).exists()]):
        raise TarryError(f"{folder} holds a {taken[0]} that is not Tarry's; save to another folder")
    if (folder / adapter.CONFIG).exists():
        raise TarryError(f"{folder} holds an adapter, which would apply to this model too; save to another folder")
    stored = None
    with suppress(TarryError), open_tensors(folder / WEIGHTS) as file:  # Damaged weights may be replaced.
        stored = file.get_slice("embedding.weight")[:1]
    if stored is not None and stored.element_size() > model.weight_format.dtype.itemsize:
        wider = storage_name(stored.dtype)
        raise TarryError(
            f"saving would round the {wider} weights in {folder}; load with weights={wider!r}, or save elsewhere"
        )


def parse_config(stored: dict[str, Any], path: Path) -> ModelConfig | PlainConfig:
    version, method, settings = (stored.get(key) for key in ("format_version", "method", "settings"))
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TarryError(f"{path} has format {version}, and this Tarry reads up to {FORMAT_VERSION}; upgrade Tarry")
    if version not in (1, FORMAT_VERSION) or not isinstance(method, str) or not isinstance(settings, dict):
        raise TarryError(f"{path} lacks its format_version, method or settings; restore it from a copy")
    try:
        if method in NETWORKS and "inputs" in stored:
            return PlainConfig.parse(NETWORKS[method], Inputs.parse(stored["inputs"]), settings)
        return ModelConfig.parse(method, settings)
    except TarryError as error:
        raise TarryError(f"{path}: {error}") from error


def names_in_checkpoint(stored: str) -> tuple[str, ...]:
    """The model's name for a tensor of a run's checkpoint. The optimiser's have none."""
    return (stored.removeprefix(CHECKPOINT_PREFIX),) if stored.startswith(CHECKPOINT_PREFIX) else ()

"""From loose settings to what a run needs: its config, source, tokenizer and lesson."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import Paths, PythonText, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.rows import TaskRows
from tarry.data.tasks.task import Task
from tarry.data.tokenizing import TRAINERS, byte_tokenizer
from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.model.core.shape import size_preset
from tarry.settings import Settings, distribute, last_value
from tarry.training.corpus import prepare_corpus
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings, TrainSettings

DEFAULT_METHOD = "sdt"
FINE_TUNING_LENGTH = 512
TRAINED_VOCAB_SIZE = 4096
BYTE_VOCAB_SIZE = 257

Source = TextSource | Task


def sections_of(method: str) -> dict[str, type[Settings]]:
    return {"train": TrainSettings, "data": DataSettings, **ModelConfig.sections(method)}


def base_of(start_from: str | Path | None, settings: Mapping[str, Any]) -> str | Path | None:
    return start_from if start_from is not None else last_value(settings, "train.start_from", "") or None


def parse_settings(
    method: str, settings: Mapping[str, Any], fine_tunes: bool
) -> tuple[dict[str, dict[str, Any]], TrainSettings, DataSettings]:
    """The model's settings by section, and the others."""
    given = distribute(settings, sections_of(method))
    run, text = TrainSettings.parse(given.pop("train")), DataSettings.parse(given.pop("data"))
    for name, own in (("size", run), ("tokenizer", text)):
        if fine_tunes and name in own.model_fields_set:
            raise TarryError(f"{name} is fixed by the model to start from; leave it out")
    return given, run, text


def source_of(data: Paths, run: TrainSettings, text: DataSettings) -> Source:
    if (task := find_task(data)) is None:
        return TextSource(data, text.text_field) if data else PythonText()
    idle = text.model_fields_set - {"tokenizer"} | run.model_fields_set & {"sequence_length"}
    if idle or text.tokenizer in TRAINERS:
        raise TarryError(f"{min(idle, default=f'tokenizer={text.tokenizer}')} has no effect on a task; leave it out")
    return task


def identity_of(source: Source, begun_on: object = None) -> Any:
    if isinstance(source, Task):
        return {source.name: source.model_dump(exclude={"examples"})}
    return source.fingerprint(begun_on)


def from_scratch_config(method: str, given: Mapping[str, Any], run: TrainSettings, text: DataSettings) -> ModelConfig:
    """With the vocabulary's size still provisional."""
    if text.tokenizer not in TRAINERS and "vocab_size" in given["model"]:
        raise TarryError(
            f"vocab_size is fixed by the tokenizer {text.tokenizer}; leave it out, or choose bpe or greedtok"
        )
    vocab_size = TRAINED_VOCAB_SIZE if text.tokenizer in TRAINERS else BYTE_VOCAB_SIZE
    config = ModelConfig.parse(method, {"model": size_preset(run.size) | {"vocab_size": vocab_size}}, given)
    if config.shape.vocab_size < BYTE_VOCAB_SIZE:
        raise TarryError(f"vocab_size must be at least {BYTE_VOCAB_SIZE}: every byte, and the end of a text")
    return config


def tokenizer_for(text: DataSettings, config: ModelConfig, source: Source) -> Tokenizer:
    if text.tokenizer == "bytes":
        return byte_tokenizer()
    if text.tokenizer in TRAINERS and isinstance(source, TextSource):
        return TRAINERS[text.tokenizer](source, config.shape.vocab_size)
    try:
        return Tokenizer.load(text.tokenizer)
    except TarryError as error:
        raise TarryError(f"the tokenizer is none of bytes, {', '.join(TRAINERS)}, and {error}") from error


def training_data_for(
    folder: RunFolder,
    source: Source,
    tokenizer: Tokenizer,
    text: DataSettings,
    length: int,
    held_out_tokens: int,
    progress: bool,
) -> TrainingData:
    if isinstance(source, Task):
        lesson = TrainingData.of_task(TaskRows(source, tokenizer), held_out_tokens)
        folder.note(data=source.name)
        return lesson
    sizes = {"length": length, "calibration_tokens": held_out_tokens, "validation_tokens": held_out_tokens}
    return TrainingData.of_text(prepare_corpus(folder, source, tokenizer, text, **sizes, progress=progress))

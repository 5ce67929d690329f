"""Turn a user's settings into a run's model config, data source, tokenizer and training data."""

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
from tarry.settings import Settings, last_value, split_into_sections
from tarry.training.corpus import prepare_corpus
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings, TrainSettings

DEFAULT_METHOD = "sdt"
FINE_TUNING_LENGTH = 512  # the default sequence length for a pretrained model
TRAINED_VOCAB_SIZE = 4096  # the default for a tokenizer that is trained on the data
BYTE_VOCAB_SIZE = 257  # every byte, and the end-of-text token

Source = TextSource | Task


def settings_sections(method: str) -> dict[str, type[Settings]]:
    """Returns every section of settings that a run of this method accepts, by name."""
    return {"train": TrainSettings, "data": DataSettings, **ModelConfig.sections(method)}


def base_model_path(start_from: str | Path | None, settings: Mapping[str, Any]) -> str | Path | None:
    """Returns the folder or hub name of the model to fine-tune, if any. The argument overrides the setting."""
    if start_from is not None:
        return start_from
    return last_value(settings, "train.start_from", "") or None


def parse_settings(
    method: str, settings: Mapping[str, Any], fine_tuning: bool
) -> tuple[dict[str, dict[str, Any]], TrainSettings, DataSettings]:
    """Returns the model's settings by section, not yet validated, and the validated `train` and `data` sections."""
    by_section = split_into_sections(settings, settings_sections(method))
    train_settings = TrainSettings.parse(by_section.pop("train"))
    data_settings = DataSettings.parse(by_section.pop("data"))
    if train_settings.lora and not fine_tuning:
        raise TarryError("lora adapts a pretrained model; name one with --from")
    for name, section in (("size", train_settings), ("tokenizer", data_settings)):
        if fine_tuning and name in section.model_fields_set:
            raise TarryError(f"{name} is fixed by the model to start from; leave it out")
    return by_section, train_settings, data_settings


def open_source(data: Paths, train_settings: TrainSettings, data_settings: DataSettings) -> Source:
    """Returns the text or the task that `data` names. With a task, settings that apply only to text are refused."""
    if (task := find_task(data)) is None:
        return TextSource(data, data_settings) if data else PythonText()
    text_only = data_settings.model_fields_set - {"tokenizer"}
    text_only |= train_settings.model_fields_set & {"sequence_length"}
    if text_only:
        raise TarryError(f"{min(text_only)} has no effect on a task; leave it out")
    if data_settings.tokenizer in TRAINERS:
        raise TarryError(f"tokenizer={data_settings.tokenizer} has no effect on a task; leave it out")
    return task


def source_identity(source: Source, recorded_identity: object = None) -> Any:
    """Returns a task's settings or a text's fingerprint. A resumed run passes the identity that it recorded."""
    if isinstance(source, Task):
        return {source.name: source.model_dump(exclude={"examples"})}
    return source.fingerprint(recorded_identity)


def from_scratch_config(
    method: str, model_settings: Mapping[str, Any], train_settings: TrainSettings, data_settings: DataSettings
) -> ModelConfig:
    """Returns the config of a new model. Its vocab_size is provisional until the tokenizer is loaded or trained."""
    trains_tokenizer = data_settings.tokenizer in TRAINERS
    if not trains_tokenizer and "vocab_size" in model_settings["model"]:
        raise TarryError(
            f"vocab_size is fixed by the tokenizer {data_settings.tokenizer}; leave it out, or choose bpe or greedtok"
        )
    vocab_size = TRAINED_VOCAB_SIZE if trains_tokenizer else BYTE_VOCAB_SIZE
    defaults = {"model": size_preset(train_settings.size) | {"vocab_size": vocab_size}}
    config = ModelConfig.parse(method, defaults, model_settings)
    if config.shape.vocab_size < BYTE_VOCAB_SIZE:
        raise TarryError(f"vocab_size must be at least {BYTE_VOCAB_SIZE}, for every byte and the end-of-text token")
    return config


def tokenizer_for(settings: DataSettings, config: ModelConfig, source: Source) -> Tokenizer:
    """Build, train or load the tokenizer that the settings name, with any chat template that they name."""
    return settings.with_chat_template(_named_tokenizer(settings, config, source))


def _named_tokenizer(settings: DataSettings, config: ModelConfig, source: Source) -> Tokenizer:
    if settings.tokenizer == "bytes":
        return byte_tokenizer()
    if settings.tokenizer in TRAINERS and isinstance(source, TextSource):
        return TRAINERS[settings.tokenizer](source, config.shape.vocab_size)
    try:
        return Tokenizer.load(settings.tokenizer)
    except TarryError as error:
        raise TarryError(f"the tokenizer is none of bytes, {', '.join(TRAINERS)}, and {error}") from error


def training_data_for(
    folder: RunFolder,
    source: Source,
    tokenizer: Tokenizer,
    settings: DataSettings,
    length: int,
    held_out_tokens: int,
    progress: bool,
    vocab_size: int | None = None,
) -> TrainingData:
    if isinstance(source, Task):
        data = TrainingData.from_task(TaskRows(source, tokenizer), held_out_tokens)
        folder.update_record(data=source.name)
        return data
    corpus = prepare_corpus(
        folder,
        source,
        tokenizer,
        settings,
        length=length,
        calibration_tokens=held_out_tokens,
        validation_tokens=held_out_tokens,
        progress=progress,
        vocab_size=vocab_size,
    )
    return TrainingData.from_corpus(corpus)

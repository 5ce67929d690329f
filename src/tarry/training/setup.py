"""Turn a user's settings into a run's model config, data source, tokenizer and training data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tarry.checkpoint.model import AnyConfig
from tarry.checkpoint.networks import default_settings, find_network
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.rows import Form
from tarry.data.sources import Paths, PythonText, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.rows import TaskRows
from tarry.data.tasks.task import Task
from tarry.data.tasks.trees import TreeTask
from tarry.data.tokenizer_training import TRAINERS
from tarry.data.tokenizing import byte_tokenizer
from tarry.errors import TarryError
from tarry.evaluation.evaluate import check_task
from tarry.evaluation.rows import scored_form
from tarry.model.config import ModelConfig
from tarry.model.core.shape import size_preset
from tarry.model.plain.network import Inputs, Network, PlainConfig
from tarry.settings import Settings, last_value, split_into_sections
from tarry.training.corpus import prepare_corpus
from tarry.training.data import TrainingData, count_targets, plain_loss
from tarry.training.folder import RunFolder
from tarry.training.frozen_embeddings import settings_of_donor
from tarry.training.settings import FINE_TUNING_LENGTH, DataSettings, TrainSettings

DEFAULT_METHOD = "sdt"
TRAINED_VOCAB_SIZE = 4096  # the default for a tokenizer that is trained on the data
WORD_VOCAB_SIZE, FEWEST_WORDS = 10_000, 4  # as in the Penn Treebank's language-model data; and one real word
BYTE_VOCAB_SIZE = 257  # every byte, and the end-of-text token

Source = TextSource | Task


def settings_sections(method: str) -> dict[str, type[Settings]]:
    """Returns every section of settings that a run of this method accepts, by name."""
    network = find_network(method)
    model_sections = PlainConfig.sections(network) if network else ModelConfig.sections(method)
    return {"train": TrainSettings, "data": DataSettings, **model_sections}


def default_data(method: str, data: Paths) -> Paths:
    """A network that cannot learn from text has a task for its default data."""
    network = find_network(method)
    return "task:listops" if not data and network and network.text_defaults is None else data


def with_defaults(
    method: str, settings: Mapping[str, Any], on_task: bool = False, fine_tuning: bool = False
) -> dict[str, dict[str, Any]]:
    """Sorts the settings into sections. A plain module has defaults of its own, which depend on the kind of data."""
    sections = settings_sections(method)
    given = split_into_sections(settings, sections)
    network = find_network(method)
    if donor := given["train"].get("frozen_embeddings"):
        if network or fine_tuning:
            raise TarryError("frozen_embeddings is for a decoder that trains from scratch; leave it out")
        given["train"]["frozen_embeddings"] = str(donor)
        return settings_of_donor(str(donor), given)
    if network is None:
        return given
    size = "tiny" if fine_tuning else given["train"].get("size", "tiny")
    defaults = split_into_sections(default_settings(network, str(size), on_task), sections)
    if fine_tuning:  # The model and its tokenizer exist.
        defaults = {name: {} for name in sections} | {"train": defaults["train"]}
    if "optimizer" in given["train"] or fine_tuning:  # The default rate suits neither.
        defaults["train"].pop("learning_rate", None)
    if not on_task:
        defaults["data"]["read_trees"] = True
    return {name: defaults[name] | given[name] for name in sections}


def base_model_path(start_from: str | Path | None, settings: Mapping[str, Any]) -> str | Path | None:
    """Returns the folder or hub name of the model to fine-tune, if any. The argument overrides the setting."""
    if start_from is not None:
        return start_from
    return last_value(settings, "train.start_from", "") or None


def parse_settings(
    method: str, settings: Mapping[str, Any], fine_tuning: bool, on_task: bool = False
) -> tuple[dict[str, dict[str, Any]], TrainSettings, DataSettings]:
    """Returns the model's settings by section, not yet validated, and the validated `train` and `data` sections."""
    by_section = with_defaults(method, settings, on_task, fine_tuning)
    train_settings = TrainSettings.parse(by_section.pop("train"))
    data_settings = DataSettings.parse(by_section.pop("data"))
    if find_network(method):
        for name, value in {"lora": True, "activation_checkpointing": True, "precision": "bfloat16"}.items():
            if getattr(train_settings, name) == value:
                raise TarryError(f"{name}={str(value).lower()} is for decoders, and {method} is not one; leave it out")
    if train_settings.lora and not fine_tuning:
        raise TarryError("lora adapts a pretrained model; name one with --from")
    for name, section in (("size", train_settings), ("tokenizer", data_settings)):
        if fine_tuning and name in section.model_fields_set:
            raise TarryError(f"{name} is fixed by the model to start from; leave it out")
    return by_section, train_settings, data_settings


def sequence_length(config: AnyConfig, settings: TrainSettings, pretrained: bool = False) -> int:
    return settings.row_length(config.shape.context, FINE_TUNING_LENGTH if pretrained else config.shape.context)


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


def source_identity(source: Source, out: Path | None = None) -> Any:
    """Returns a task's settings or a text's fingerprint. `out` is the folder of a run that may resume."""
    if isinstance(source, Task):
        return {source.name: source.model_dump(exclude={"examples"})}
    return source.fingerprint() if out is None else RunFolder(out).text_identity(source)


def from_scratch_config(
    method: str, model_settings: Mapping[str, Any], train_settings: TrainSettings, data_settings: DataSettings
) -> AnyConfig:
    """Returns the config of a new model, which is provisional until `fitted_to_data` has seen the tokenizer."""
    trains_tokenizer, has_words = data_settings.tokenizer in TRAINERS, data_settings.tokenizer == "words"
    if not trains_tokenizer and "vocab_size" in model_settings["model"]:
        raise TarryError(
            f"vocab_size is fixed by the tokenizer {data_settings.tokenizer}; leave it out, or choose bpe or greedtok"
        )
    vocab_size = WORD_VOCAB_SIZE if has_words else TRAINED_VOCAB_SIZE if trains_tokenizer else BYTE_VOCAB_SIZE
    config: AnyConfig
    if network := find_network(method):
        inputs = Inputs(task=None if network.text_defaults else "listops")
        config = PlainConfig.parse(network, inputs, {"vocab_size": vocab_size}, model_settings)
    else:
        defaults = {"model": size_preset(train_settings.size) | {"vocab_size": vocab_size}}
        config = ModelConfig.parse(method, defaults, model_settings)
    if has_words and config.shape.vocab_size < FEWEST_WORDS:
        raise TarryError(f"vocab_size must be at least {FEWEST_WORDS}, for a word beside the special tokens")
    if not has_words and config.shape.vocab_size < BYTE_VOCAB_SIZE:
        raise TarryError(f"vocab_size must be at least {BYTE_VOCAB_SIZE}, for every byte and the end-of-text token")
    return config


def fitted_to_data(config: AnyConfig, tokenizer: Tokenizer, source: Source) -> AnyConfig:
    vocabulary = {"vocab_size": tokenizer.vocab_size}
    if isinstance(config, ModelConfig):
        return config.changed(vocabulary)
    return config.changed(vocabulary, _inputs(config.network, tokenizer, source))


def _inputs(network: type[Network], tokenizer: Tokenizer, source: Source) -> Inputs:
    if isinstance(source, TreeTask):
        separator_id = TaskRows(source, tokenizer).token_id(source.separator) if source.separator else None
        return Inputs(task=source.name, separator_id=separator_id, has_trees=network.learns_from_trees)
    if isinstance(source, Task):
        return Inputs()
    has_trees = network.learns_from_trees and source.has_constituents
    return Inputs(sentence_end_id=tokenizer.line_break_id, has_trees=has_trees)


def check_data(config: AnyConfig, source: Source, fine_tuning: bool) -> None:
    """Refuses data that a plain module cannot learn from."""
    if isinstance(config, ModelConfig):
        return
    network = config.network
    if isinstance(source, Task):
        if network.text_defaults is None and not isinstance(source, TreeTask):
            raise TarryError(f"{network.name} classifies inputs that have trees; use task:listops or task:logic")
        check_task(config if fine_tuning else replace(config, inputs=Inputs()), source)
    elif fine_tuning and config.is_classifier:
        raise TarryError(f"this {network.name} classifies task:{config.inputs.task}, and not text; give that task")
    elif network.learns_from_trees and not source.has_constituents and any(x.is_bracketed for x in source.treebanks):
        raise TarryError(f"{network.name} learns from trees or without them; give only bracketed treebanks, or none")


def row_form(config: AnyConfig, source: Source) -> Form:
    if isinstance(config, ModelConfig):
        return "windows"
    has_trees = isinstance(source, TreeTask) if isinstance(source, Task) else source.has_constituents
    return "trees" if config.inputs.has_trees and has_trees else scored_form(config.network.loss_kind)


def tokenizer_for(settings: DataSettings, config: AnyConfig, source: Source) -> Tokenizer:
    """Build, train or load the tokenizer that the settings name, with any chat template that they name."""
    return settings.with_chat_template(_named_tokenizer(settings, config, source))


def _named_tokenizer(settings: DataSettings, config: AnyConfig, source: Source) -> Tokenizer:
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
    config: AnyConfig,
    conversation_length: int | None = None,
) -> TrainingData:
    form = row_form(config, source)
    if isinstance(source, Task):
        data = TrainingData.from_task(TaskRows(source, tokenizer, with_trees=form == "trees"), held_out_tokens)
        folder.update_record(data=source.name)
    else:
        corpus = prepare_corpus(
            folder,
            source,
            tokenizer,
            settings,
            length=length,
            calibration_tokens=held_out_tokens,
            validation_tokens=held_out_tokens,
            progress=progress,
            vocab_size=config.shape.vocab_size,
            form=form,
            conversation_length=conversation_length,
        )
        data = TrainingData.from_corpus(corpus)
    return data if isinstance(config, ModelConfig) else replace(data, objective=plain_loss, loss_terms=count_targets)

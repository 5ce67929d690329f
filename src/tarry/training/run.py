"""`tarry.train`: from settings and text to a calibrated model in a folder."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tarry.checkpoint import format
from tarry.checkpoint.conversion import converted, fit_added_parts
from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model, untrained
from tarry.checkpoint.tensors import distinct_state
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.sources import Paths, PythonText, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.rows import TaskRows
from tarry.data.tasks.task import Task
from tarry.data.tokenizing import TRAINERS, byte_tokenizer
from tarry.devices import choose_device
from tarry.errors import TarryError
from tarry.evaluation.budgets import budget_table
from tarry.model.config import ModelConfig
from tarry.model.core.shape import size_preset
from tarry.model.decoder import calibrate
from tarry.settings import distribute, last_value
from tarry.training.corpus import prepare_corpus
from tarry.training.folder import RunFolder
from tarry.training.lesson import Lesson
from tarry.training.loop import Loop
from tarry.training.optimizer import Optimizer
from tarry.training.settings import MAY_CHANGE, DataSettings, TrainSettings

DEFAULT_METHOD = "sdt"
TRAINED_VOCAB_SIZE = 4096
BYTE_VOCAB_SIZE = 257
FINE_TUNING_LENGTH = 512


def train(
    method: str | None = None,
    *,
    data: Paths = (),
    out: str | Path | None = None,
    start_from: str | Path | None = None,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> dict[str, Any]:
    """Train, or fine-tune the model `start_from`; then calibrate and save. The same call again resumes.

    Data is files, or a task such as `task:addition`; with none it reads the text that ships with Python.
    Settings come as a mapping, as keywords, or both.
    Returns the run's result, with its `folder`.
    """
    settings = {**(settings or {}), **more_settings}
    base = None if start_from is None else load(start_from, weights="float32", device="cpu")
    method = method or last_value(settings, "train.method", base.config.method if base else DEFAULT_METHOD)
    given = distribute(settings, {"train": TrainSettings, "data": DataSettings, **ModelConfig.sections(method)})
    run, text = TrainSettings.parse(given.pop("train")), DataSettings.parse(given.pop("data"))
    device = choose_device(run.device)
    model = None if base is None else _for_fine_tuning(base, method, given, run, text)
    config = model.config if model else _from_scratch_config(method, given, run, text)
    length = run.row_length(config.shape.context, FINE_TUNING_LENGTH if base else config.shape.context)

    source = _source(data, run, text)
    identity = {
        "method": config.method,
        "text": {source.name: source.model_dump(exclude={"examples"})}
        if isinstance(source, Task)
        else source.fingerprint(),
        "start_from": base.fingerprint() if base else None,
        "train": run.model_dump(exclude=MAY_CHANGE | {"method", "size"}),
        "data": text.model_dump(),
    } | config.values()
    with RunFolder.claim(Path(out or f"runs/{config.method}"), identity) as folder:
        if (result := folder.result()) is not None:
            return {"folder": str(folder.path)} | result
        if model is None:
            model = _untrained(config, _tokenizer(folder, text, config, source), run)
        tokenizer, held_out = model.require_tokenizer(), run.validation_tokens
        if isinstance(source, Task):
            lesson = Lesson.of_task(TaskRows(source, tokenizer), held_out)
            folder.note(data=source.name)
        else:
            sizes = {"length": length, "calibration_tokens": held_out, "validation_tokens": held_out}
            lesson = Lesson.of_text(prepare_corpus(folder, source, tokenizer, text, **sizes, progress=progress))
        format.save(folder.path, model, model.tokenizer, weights=False)
        model.to(device)
        if base is not None:
            fit_added_parts(model, base, *lesson.calibration)
        optimizer = Optimizer(model, run, pretrained=base is not None)
        loop = Loop(model, distinct_state(model), optimizer, lesson, folder)
        loop.run(progress)
        calibrate(model, *lesson.calibration, progress=progress)
        loop.validate(run.steps)
        format.save(folder.path, model, model.tokenizer)
        folder.finish(result := _result(model, lesson, run, progress))
        return {"folder": str(folder.path)} | result


def _source(data: Paths, run: TrainSettings, text: DataSettings) -> TextSource | Task:
    if (task := find_task(data)) is None:
        return TextSource(data, text.text_field) if data else PythonText()
    idle = text.model_fields_set - {"tokenizer"} | run.model_fields_set & {"sequence_length"}
    if idle or text.tokenizer in TRAINERS:
        raise TarryError(f"{min(idle, default=f'tokenizer={text.tokenizer}')} has no effect on a task; leave it out")
    return task


def _for_fine_tuning(
    base: Model, method: str, given: Mapping[str, Any], run: TrainSettings, text: DataSettings
) -> Model:
    for name, settings in (("size", run), ("tokenizer", text)):
        if name in settings.model_fields_set:
            raise TarryError(f"{name} is fixed by the model to start from; leave it out")
    base.require_tokenizer()
    return converted(base, method, given, run.seed)


def _from_scratch_config(method: str, given: Mapping[str, Any], run: TrainSettings, text: DataSettings) -> ModelConfig:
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


def _tokenizer(folder: RunFolder, text: DataSettings, config: ModelConfig, source: TextSource | Task) -> Tokenizer:
    if (folder.path / format.CONFIG).exists():  # written after the tokenizer's files
        return Tokenizer.load(folder.path)
    if text.tokenizer == "bytes":
        return byte_tokenizer()
    if text.tokenizer in TRAINERS and isinstance(source, TextSource):
        return TRAINERS[text.tokenizer](source, config.shape.vocab_size)
    try:
        return Tokenizer.load(text.tokenizer)
    except TarryError as error:
        raise TarryError(f"the tokenizer is none of bytes, {', '.join(TRAINERS)}, and {error}") from error


@torch.no_grad()
def _untrained(config: ModelConfig, tokenizer: Tokenizer, run: TrainSettings) -> Model:
    config = ModelConfig.parse(config.method, config.values(), {"vocab_size": tokenizer.vocab_size})
    model = untrained(config, tokenizer, run.seed)
    for block in model.block_list():  # every block starts as the identity, which trains markedly faster
        for output in block.output_maps():
            output.weight.zero_()
    return model


def _result(model: Model, lesson: Lesson, run: TrainSettings, progress: bool) -> dict[str, Any]:
    parameters = sum(weight.numel() for weight in model.parameters())
    timed_tokens = max(16, min(512, 4 * run.steps, 10**10 // parameters))  # a sliver of the run's own time
    table = budget_table(model, lesson.validation, timed_tokens, progress, score=lesson.score, timed_rows=lesson.timed)
    return {
        "method": model.config.method,
        "parameters": parameters,
        "steps": run.steps,
        "tokens": run.steps * run.batch_size * lesson.row_length,
        "validation": asdict(lesson.score(model, lesson.validation, None)),
        "budgets": [asdict(row) for row in table],
    }

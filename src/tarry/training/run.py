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
from tarry.data.sources import Paths
from tarry.devices import choose_device
from tarry.errors import TarryError
from tarry.evaluation.budgets import budget_table
from tarry.model.config import ModelConfig
from tarry.model.decoder import calibrate
from tarry.settings import distribute, last_value
from tarry.training.folder import RunFolder
from tarry.training.lesson import Lesson
from tarry.training.loop import Loop
from tarry.training.optimizer import Optimizer
from tarry.training.settings import MAY_CHANGE, DataSettings, TrainSettings
from tarry.training.setup import from_scratch_config, identity_of, lesson_for, sections_of, source_of, tokenizer_for

DEFAULT_METHOD = "sdt"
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
    given = distribute(settings, sections_of(method))
    run, text = TrainSettings.parse(given.pop("train")), DataSettings.parse(given.pop("data"))
    device = choose_device(run.device)
    model = None if base is None else _for_fine_tuning(base, method, given, run, text)
    config = model.config if model else from_scratch_config(method, given, run, text)
    length = run.row_length(config.shape.context, FINE_TUNING_LENGTH if base else config.shape.context)

    source = source_of(data, run, text)
    identity = {
        "method": config.method,
        "text": identity_of(source),
        "start_from": base.fingerprint() if base else None,
        "train": run.model_dump(exclude=MAY_CHANGE | {"method", "size"}),
        "data": text.model_dump(),
    } | config.values()
    with RunFolder.claim(Path(out or f"runs/{config.method}"), identity) as folder:
        if (result := folder.result()) is not None:
            return {"folder": str(folder.path)} | result
        if model is None:
            began = (folder.path / format.CONFIG).exists()  # written after the tokenizer's files
            tokenizer = Tokenizer.load(folder.path) if began else tokenizer_for(text, config, source)
            model = _untrained(config, tokenizer, run)
        lesson = lesson_for(folder, source, model.require_tokenizer(), text, length, run.validation_tokens, progress)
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


def _for_fine_tuning(
    base: Model, method: str, given: Mapping[str, Any], run: TrainSettings, text: DataSettings
) -> Model:
    for name, settings in (("size", run), ("tokenizer", text)):
        if name in settings.model_fields_set:
            raise TarryError(f"{name} is fixed by the model to start from; leave it out")
    base.require_tokenizer()
    return converted(base, method, given, run.seed)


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

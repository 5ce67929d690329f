"""`tarry.train`: from settings and text to a calibrated model in a folder."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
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
from tarry.devices import check_memory, choose_device
from tarry.evaluation.budgets import budget_table
from tarry.model.config import ModelConfig
from tarry.model.decoder import calibrate
from tarry.settings import last_value
from tarry.training.costs import weight_memory
from tarry.training.data import TrainingData
from tarry.training.folder import RunFolder
from tarry.training.process_group import joined
from tarry.training.settings import DataSettings, StepSettings, TrainSettings
from tarry.training.setup import (
    DEFAULT_METHOD,
    FINE_TUNING_LENGTH,
    Source,
    base_of,
    from_scratch_config,
    identity_of,
    parse_settings,
    source_of,
    tokenizer_for,
    training_data_for,
)
from tarry.training.trainer import Trainer, check_can_step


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
    Settings come as a mapping, as keywords, or both. Under `torchrun`, every process makes the same call.
    Returns the run's result, with its `folder`.
    """
    settings = {**(settings or {}), **more_settings}
    start_from = base_of(start_from, settings)
    base = None if start_from is None else load(start_from, weights="float32", device="cpu")
    method = method or last_value(settings, "train.method", base.config.method if base else DEFAULT_METHOD)
    given, run, text = parse_settings(method, settings, fine_tunes=base is not None)
    model = None if base is None else converted(base, method, given, run.seed)
    config = model.config if model else from_scratch_config(method, given, run, text)
    length = run.row_length(config.shape.context, FINE_TUNING_LENGTH if base else config.shape.context)
    if base is not None:
        base.require_tokenizer()

    with joined(run.parallel, out := Path(out or f"runs/{config.method}"), run.device) as group:
        device, progress = choose_device(run.device), progress and group.is_rank_zero
        check_can_step(run, group)
        with torch.random.fork_rng(devices=[]):
            needed = sum(weight_memory(model or Model(config), run, base is not None, group.size).values())
        check_memory(needed, device, "training this model", "choose a smaller one, or see what --dry-run says")
        source = source_of(data, run, text)
        identity = {
            "method": config.method,
            "text": group.on_rank_zero(lambda: identity_of(source, RunFolder.text_of(out))),
            "start_from": base.fingerprint() if base else None,
            "train": run.identity("method", "size"),
            "data": text.model_dump(),
        } | config.values()
        with RunFolder.claim(out, identity, group) as folder:
            if (result := folder.result()) is None:
                model = model or _untrained(
                    config, group.on_rank_zero(partial(_tokenizer, folder, text, config, source)), run
                )
                tokenizer = model.require_tokenizer()
                lesson = training_data_for(folder, source, tokenizer, text, length, run.validation_tokens, progress)
                group.on_rank_zero(partial(format.save, folder.path, model, tokenizer, weights=False))
                model.to(device)
                if base is not None:
                    fit_added_parts(model, base, *lesson.calibration)
                loop = Trainer(model, partial(distinct_state, model), run, lesson, folder, pretrained=base is not None)
                loop.run(progress)
                result = group.on_rank_zero(partial(_finish, loop, progress))
            return {"folder": str(folder.path)} | result


def _tokenizer(folder: RunFolder, text: DataSettings, config: ModelConfig, source: Source) -> dict[str, bytes]:
    began = (folder.path / format.CONFIG).exists()  # written after the tokenizer's files
    return (Tokenizer.load(folder.path) if began else tokenizer_for(text, config, source)).files


@torch.no_grad()
def _untrained(config: ModelConfig, tokenizer_files: Mapping[str, bytes], run: TrainSettings) -> Model:
    tokenizer = Tokenizer(tokenizer_files)
    config = ModelConfig.parse(config.method, config.values(), {"vocab_size": tokenizer.vocab_size})
    model = untrained(config, tokenizer, run.seed)
    for block in model.block_list():  # every block starts as the identity, which trains markedly faster
        for output in block.output_maps():
            output.weight.zero_()
    return model


def _finish(loop: Trainer, progress: bool) -> dict[str, Any]:
    model, folder = loop.model, loop.folder
    calibrate(model, *loop.lesson.calibration, progress=progress)
    loop.validate(loop.settings.steps)
    format.save(folder.path, model, model.tokenizer)
    folder.finish(result := _result(model, loop.lesson, loop.settings, progress))
    return result


def _result(model: Model, lesson: TrainingData, run: StepSettings, progress: bool) -> dict[str, Any]:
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

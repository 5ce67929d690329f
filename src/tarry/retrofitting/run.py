"""`tarry.retrofit`: from a pretrained model to one with a budget, in a folder."""

import copy
import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tarry.checkpoint import format
from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state
from tarry.data.sources import Paths, TextSource
from tarry.errors import TarryError
from tarry.evaluation.budgets import budget_table
from tarry.evaluation.scoring import score_rows
from tarry.model.decoder import calibrate
from tarry.retrofitting.distillation import Tuning
from tarry.retrofitting.lora import adapted
from tarry.retrofitting.max_loss import lowest_budget_within
from tarry.retrofitting.recipes import Recipe, find_recipe
from tarry.retrofitting.sample_text import check_can_write, write_sample
from tarry.retrofitting.settings import TUNING, RetrofitSettings
from tarry.settings import distribute, last_value
from tarry.training.corpus import Corpus, prepare_corpus
from tarry.training.folder import SAMPLE, RunFolder
from tarry.training.loop import Loop
from tarry.training.optimizer import Optimizer
from tarry.training.settings import MAY_CHANGE, DataSettings

logger = logging.getLogger(__name__)

ROW_LENGTH = 256
TIMED_TOKENS = 64
# Every fourth row or so: held-out rows then come from as many documents as possible.
HELD_OUT = DataSettings(held_out=0.25, held_out_stretches=1024)


def retrofit(
    model: str | Path,
    method: str | None = None,
    *,
    out: str | Path,
    data: Paths = (),
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> dict[str, Any]:
    """Make a pretrained dense model cheaper, and save it in `out`. The same call again resumes.

    With no data, the model writes its own. Returns the run's result, with its `folder`.
    """
    settings = {**(settings or {}), **more_settings}
    recipe = find_recipe(method or last_value(settings, "retrofit.method", "predictive"))
    given = distribute(settings, {"retrofit": RetrofitSettings, **recipe.sections()})
    run = _parse_run(given.pop("retrofit"), recipe, has_data=bool(data))
    source = TextSource(data, run.text_field) if data else None
    base = _load_base(model, run)
    length = run.row_length(base.config.shape.context, ROW_LENGTH)
    if source is None:
        check_can_write(base, run.sample_tokens, length)
    # Tuning in full changes the shared weights, so a base to distil from then needs its own.
    keeps_base = run.steps and run.backbone == "full" and run.objective == "distil"
    student = recipe.start(copy.deepcopy(base) if keeps_base else base, given, run)

    only_default = {"budget", "max_loss"} if student.budget_range[0] < 1 else set()  # these need no new fit
    identity = {
        "method": recipe.name,
        "text": source.fingerprint() if source else None,
        "base": base.fingerprint(),
        "retrofit": run.model_dump(exclude=MAY_CHANGE | only_default | {"method"}),
    } | student.config.values()
    with RunFolder.claim(Path(out), identity) as folder:
        result, asked = folder.result(), {"budget": run.budget, "max_loss": run.max_loss}
        if result is None or result["asked"] != asked:
            if result is None and progress:
                minutes = _minutes(recipe.passes(student, run), base, run, length, writes_text=source is None)
                logger.warning("this takes about %d min here; if it is stopped, the same command resumes", minutes)
            corpus = _corpus(
                source or _own_text(base, folder, run, length, progress), base, folder, run, length, progress
            )
            if result is None:
                student, result = _carry_out(recipe, base, student, corpus, run, folder, progress)
            else:
                del base, student
                student = load(folder.path, weights=result["weights"], device=run.device)
            if run.max_loss is not None:
                student.default_budget = lowest_budget_within(
                    run.max_loss, student, corpus.validation, result["budgets"]
                )
            elif only_default:
                student.default_budget = run.budget or result["method_default"]
            format.save(folder.path, student, student.tokenizer)
            result |= {
                "base": str(model),
                "own_text": not data,
                "asked": asked,
                "default_budget": student.default_budget,
            }
            folder.finish(result)
        return {"folder": str(folder.path)} | result


def _parse_run(given: Mapping[str, Any], recipe: Recipe, has_data: bool) -> RetrofitSettings:
    values = recipe.defaults | dict(given)
    idle = dict.fromkeys(recipe.unused, f"on {recipe.name}")
    idle |= {"sample_tokens": "with data"} if has_data else {"text_field": "without data"}
    idle |= dict.fromkeys(() if values.get("steps") else TUNING, "without tuning steps")
    for name in given:
        if name in idle:
            raise TarryError(f"{name} has no effect {idle[name]}; leave it out")
    return RetrofitSettings.parse(values)


def _load_base(source: str | Path, run: RetrofitSettings) -> Model:
    base = load(source, weights=run.weights, device=run.device)
    if base.config.method != "dense":
        raise TarryError(f"{source} already has the method {base.config.method}; retrofit the dense model instead")
    base.require_tokenizer()
    return base


def _minutes(fitting: float, base: Model, run: RetrofitSettings, length: int, writes_text: bool) -> int:
    """From the time of one pass, and each stage's work as a rough multiple of a pass."""
    rows = torch.zeros(max(1, 512 // length), length + 1, dtype=torch.long)
    score_rows(base, rows)  # the first pass is slow
    began = time.monotonic()
    tokens = score_rows(base, rows).tokens
    seconds_per_token = (time.monotonic() - began) / tokens
    tuning = run.steps * run.batch_size * length * (3.3 if run.objective == "distil" else 2.3)
    others = 2.5 * run.sample_tokens * writes_text + 3 * run.calibration_tokens + 7 * run.validation_tokens
    return math.ceil((fitting + tuning + others) * seconds_per_token / 60)


def _own_text(base: Model, folder: RunFolder, run: RetrofitSettings, length: int, progress: bool) -> TextSource:
    if not (folder.path / SAMPLE).exists():
        write_sample(folder.path / SAMPLE, base, run.sample_tokens, length, run.seed, progress)
    source = TextSource(folder.path / SAMPLE)
    source.name = "the model's own text"
    return source


def _corpus(
    source: TextSource, base: Model, folder: RunFolder, run: RetrofitSettings, length: int, progress: bool
) -> Corpus:
    sizes = {"calibration_tokens": run.calibration_tokens, "validation_tokens": run.validation_tokens}
    corpus = prepare_corpus(
        folder, source, base.require_tokenizer(), HELD_OUT, length=length, progress=progress, **sizes
    )
    if (tokens := len(corpus.training) * length) < run.fit_tokens / 4:
        logger.warning("only %d tokens to fit on; give more text, or none, for a better and surer result", tokens)
    return corpus


def _carry_out(
    recipe: Recipe, base: Model, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool
) -> tuple[Model, dict[str, Any]]:
    base_score = score_rows(base, corpus.validation)  # now, since tuning may change the weights that it shares
    for frozen in (base, model.embedding, model.blocks, model.norm, model.head):
        frozen.requires_grad_(False)
    model = recipe.fit(model.eval(), corpus, run, folder, progress)
    if run.steps:
        _tune(model, Tuning(recipe.forward, base if run.objective == "distil" else None), corpus, run, folder, progress)
    model.default_budget = None
    calibrate(model, corpus.calibration[:, :-1], progress=progress)
    table = budget_table(model, corpus.validation, TIMED_TOKENS, progress, base=(base, base_score))
    return model, {
        "method": recipe.name,
        "weights": str(model.norm.weight.dtype).removeprefix("torch."),
        "method_default": model.default_budget,
        "share_of_layers": model.config.shape.layers / base.config.shape.layers,
        "held_out_tokens": base_score.tokens,
        "budgets": [asdict(row) for row in table],
    }


def _tune(
    model: Model, objective: Tuning, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool
) -> None:
    model.requires_grad_(run.backbone == "full").depth.requires_grad_(True)
    lora = run.backbone == "lora"
    with adapted(model, run.lora_rank, run.lora_alpha, run.learning_rate, run.seed) if lora else nullcontext():
        frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
        changing = {name: tensor for name, tensor in distinct_state(model).items() if name not in frozen}
        optimizer = Optimizer(model, run, pretrained=True)
        Loop(model, changing, optimizer, corpus.training, corpus.validation, folder, objective).run(progress)

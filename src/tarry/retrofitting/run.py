"""`tarry.retrofit`: from a pretrained model to one with a budget, in a folder."""

import copy
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state
from tarry.data.sources import Paths, TextSource
from tarry.errors import TarryError
from tarry.evaluation.budgets import BudgetRow, budget_table
from tarry.evaluation.scoring import Evaluation, score_rows
from tarry.model.decoder import calibrate
from tarry.retrofitting.distillation import Tuning
from tarry.retrofitting.lora import adapted
from tarry.retrofitting.recipes import Recipe, find_recipe
from tarry.retrofitting.sample_text import write_sample
from tarry.retrofitting.settings import TUNING, RetrofitSettings
from tarry.settings import distribute, last_value
from tarry.training.corpus import Corpus, prepare_corpus
from tarry.training.folder import RunFolder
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
    # Tuning in full changes the shared weights, so a base to distil from then needs its own.
    keeps_base = run.steps and run.backbone == "full" and run.objective == "distil"
    student = recipe.start(copy.deepcopy(base) if keeps_base else base, given, run)

    identity = {
        "method": recipe.name,
        "text": source.fingerprint() if source else None,
        "base": base.fingerprint(),
        "retrofit": run.model_dump(exclude=MAY_CHANGE | {"method"}),
    } | student.config.values()
    with RunFolder.claim(Path(out), identity) as folder:
        if (result := folder.result()) is None:
            source = source or _own_text(base, folder, run, length, progress)
            sizes = {"calibration_tokens": run.calibration_tokens, "validation_tokens": run.validation_tokens}
            corpus = prepare_corpus(
                folder, source, base.require_tokenizer(), HELD_OUT, length=length, progress=progress, **sizes
            )
            result = _carry_out(recipe, base, student, corpus, run, folder, progress)
            folder.finish(result := {"base": str(model), "own_text": not data} | result)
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


def _own_text(base: Model, folder: RunFolder, run: RetrofitSettings, length: int, progress: bool) -> TextSource:
    if run.sample_tokens < 4 * length:
        raise TarryError(f"sample_tokens must be at least {4 * length}, which is four rows; raise it")
    folder.note()
    path = folder.scratch("sample.jsonl")
    if not path.exists():
        write_sample(path, base, run.sample_tokens, length, run.seed, progress)
    source = TextSource(path)
    source.name = "the model's own text"
    return source


def _carry_out(
    recipe: Recipe, base: Model, model: Model, corpus: Corpus, run: RetrofitSettings, folder: RunFolder, progress: bool
) -> dict[str, Any]:
    base_score = score_rows(base, corpus.validation)  # now, since tuning may change the weights that it shares
    if progress:
        minutes = _minutes(recipe.passes(model, run), base, corpus, run)
        logger.warning("this takes about %d min here; if it is stopped, the same command resumes", minutes)

    for frozen in (base, model.embedding, model.blocks, model.norm, model.head):
        frozen.requires_grad_(False)
    model = recipe.fit(model.eval(), corpus, run, folder, progress)
    if run.steps:
        _tune(model, Tuning(recipe.forward, base if run.objective == "distil" else None), corpus, run, folder, progress)
    calibrate(model, corpus.calibration[:, :-1], progress=progress)

    table = budget_table(model, corpus.validation, TIMED_TOKENS, progress, base=(base, base_score))
    if run.max_loss is not None:
        model.default_budget = _lowest_budget_within(run.max_loss, model, corpus.validation, base_score, table[1:])
    elif model.budget_range[0] < 1 and (default := run.budget or recipe.default_budget):
        model.default_budget = default
    model.save(folder.path)
    return {
        "method": recipe.name,
        "default_budget": model.default_budget,
        "share_of_layers": model.config.shape.layers / base.config.shape.layers,
        "held_out_tokens": base_score.tokens,
        "budgets": [asdict(row) for row in table],
    }


def _minutes(fitting: float, base: Model, corpus: Corpus, run: RetrofitSettings) -> int:
    """From the time of one pass, and each stage's work as a rough multiple of a pass."""
    began = time.monotonic()
    tokens = score_rows(base, corpus.validation[:2]).tokens
    seconds_per_token = (time.monotonic() - began) / tokens
    tuning = run.steps * run.batch_size * corpus.training.length * (3.3 if run.objective == "distil" else 2.3)
    closing = 3 * corpus.calibration.numel() + 6 * corpus.validation.numel()
    return math.ceil((fitting + tuning + closing) * seconds_per_token / 60)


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


def _lowest_budget_within(
    max_loss: float, model: Model, rows: Tensor, base: Evaluation, table: Sequence[BudgetRow]
) -> float:
    """In hundredths, by bisection between the two rows of the table that straddle the limit."""
    limit = base.perplexity * (1 + max_loss)
    within = [round(100 * (row.budget_requested or 1)) for row in table if row.perplexity <= limit * (1 + 1e-6)]
    if not within:
        logger.warning("no budget is within %.3g%% of the base's perplexity; the default is 1", 100 * max_loss)
        return 1.0
    good, lowest = min(within), math.ceil(100 * model.budget_range[0])
    measured = [round(100 * (row.budget_requested or 1)) for row in table]
    bad = max((budget for budget in measured if budget < good), default=lowest - 1)
    while good - bad > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if score_rows(model, rows, middle / 100).perplexity <= limit else (good, middle)
    return good / 100

"""`tarry.retrofit`: from a pretrained model to one with a budget, in a folder."""

import copy
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tarry.checkpoint import format
from tarry.checkpoint.loading import default_weights, load
from tarry.checkpoint.model import Model
from tarry.data.sources import Paths, TextSource
from tarry.devices import choose_device
from tarry.errors import TarryError
from tarry.retrofitting.catalogue import find_recipe
from tarry.retrofitting.job import Job
from tarry.retrofitting.max_loss import lowest_budget_within
from tarry.retrofitting.recipe import Recipe
from tarry.retrofitting.sample_text import check_can_write
from tarry.retrofitting.settings import ROW_LENGTH, RetrofitSettings
from tarry.settings import distribute, last_value
from tarry.training.corpus import Corpus
from tarry.training.folder import RunFolder
from tarry.training.process_group import joined
from tarry.training.trainer import check_can_step

DEFAULT_BUDGET = {"budget", "max_loss"}  # the settings that choose it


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
    if "keep" in settings and not any("keep" in kind.model_fields for kind in recipe.sections().values()):
        raise TarryError(f"keep has no effect on {recipe.name}; leave it out, or use the method hybrid")
    given = distribute(settings, {"retrofit": RetrofitSettings, **recipe.sections()})
    run = _parse_run(given.pop("retrofit"), recipe, has_data=bool(data))
    with joined(run.parallel, out := Path(out), run.device) as group:
        check_can_step(run, group)
        source = TextSource(data, run.text_field) if data else None
        base = _load_base(model, run)
        length = run.row_length(base.config.shape.context, ROW_LENGTH)
        if source is None:
            check_can_write(base, run.sample_tokens, length)
        # Tuning in full changes the shared weights, so a base to distil from then needs its own.
        keeps_base = run.steps and run.backbone == "full" and run.objective == "distil"
        student = recipe.start(copy.deepcopy(base) if keeps_base else base, given, run)

        has_dial = student.budget_range[0] < 1  # then a new default budget needs no new fit
        identity = {
            "method": recipe.name,
            "text": source and group.on_rank_zero(lambda: source.fingerprint(RunFolder.text_of(out))),
            "base": base.fingerprint(),
            "retrofit": run.identity("method", *(DEFAULT_BUDGET if has_dial else ())),
            **student.config.values(),
            **recipe.identity(),
        }
        with RunFolder.claim(out, identity, group) as folder:
            result, asked = folder.result(), run.model_dump(include=DEFAULT_BUDGET)
            if result is not None and result["asked"] == asked:
                return {"folder": str(folder.path)} | result
            job = Job(recipe, base, run, length, folder, progress and group.is_rank_zero)
            if result is None:
                job.announce(student, writes_text=source is None)
                corpus = job.corpus(source)
                student, result = job.carry_out(student, corpus)
            else:
                corpus, student = job.corpus(source), _load_for_fitting(folder.path, result["weights"], run.device)
            result |= {"base": str(model), "own_text": not data, "asked": asked}
            return {"folder": str(folder.path)} | group.on_rank_zero(partial(_finish, job, student, corpus, result))


def _finish(job: Job, student: Model, corpus: Corpus, result: dict[str, Any]) -> dict[str, Any]:
    if job.run.max_loss is not None:
        student.default_budget = lowest_budget_within(job.run.max_loss, student, corpus.validation, result["budgets"])
    elif student.budget_range[0] < 1:
        student.default_budget = job.run.budget or result["method_default"]
    format.save(job.folder.path, student, student.tokenizer)
    job.folder.finish(result := result | {"default_budget": student.default_budget})
    return result


def _parse_run(given: Mapping[str, Any], recipe: Recipe, has_data: bool) -> RetrofitSettings:
    values = recipe.defaults | dict(given)
    idle = dict.fromkeys(recipe.unused, f"on {recipe.name}")
    idle |= {"sample_tokens": "with data"} if has_data else {"text_field": "without data"}
    idle |= dict.fromkeys(() if values.get("steps") else recipe.needs_steps, "without tuning steps")
    for name in given:
        if name in idle:
            raise TarryError(f"{name} has no effect {idle[name]}; leave it out")
    return RetrofitSettings.parse(values)


def _load_for_fitting(source: str | Path, weights: str | None, device: str) -> Model:
    """In one floating-point type throughout, which is what gradients and merging adapters need."""
    model = load(source, weights=weights or default_weights(choose_device(device)), device=device)
    return model.to(model.embedding.weight.dtype)


def _load_base(source: str | Path, run: RetrofitSettings) -> Model:
    base = _load_for_fitting(source, run.weights, run.device)
    if base.config.method != "dense":
        raise TarryError(f"{source} already has the method {base.config.method}; retrofit the dense model instead")
    base.require_tokenizer()
    return base

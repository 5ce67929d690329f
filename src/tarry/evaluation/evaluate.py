"""`tarry.evaluate` scores a model on text or on a generated task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tarry.checkpoint.model import Model
from tarry.data.reading import ReadingSettings
from tarry.data.sources import Paths
from tarry.data.tasks import find_task
from tarry.data.tasks.knowledge import KnowledgeGraph
from tarry.data.tasks.task import Task
from tarry.errors import TarryError
from tarry.evaluation.answers import score_task
from tarry.evaluation.choices import score_graph
from tarry.evaluation.divergence import check_comparable, divergence_from
from tarry.evaluation.ensemble import check_samples
from tarry.evaluation.latents import PosteriorMeans, describe_latents, has_latents
from tarry.evaluation.results import Evaluation
from tarry.evaluation.rows import text_rows
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.uncertainty import MonteCarlo
from tarry.model.decoder import Routing
from tarry.settings import split_into_sections


def evaluate(
    model: Model,
    data: Paths,
    *,
    budget: float | None = None,
    hold: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    routing: Routing = "causal",
    text_field: str | Sequence[str] = "text",
    samples: int | None = None,
    seed: int = 0,
    progress: bool = False,
    against: Model | None = None,
    **reading: Any,
) -> Evaluation:
    """Scores the first `max_tokens` tokens of `data`, in non-overlapping windows of `context` tokens.

    `routing="teacher"` is the top-k routing of training. It sees future tokens, so its loss is only a diagnostic.
    A task, such as `task:addition`, is scored on its answers, at each level of difficulty.
    `samples` runs that many forward passes with independent noise, which fills in `uncertainty` and any `latents`.
    `against` is a base model, from whose predictions the divergence is measured.
    Conversations are scored one by one, on the assistant's turns. `reading` takes the data settings `encoding`,
    `chat_template`, `scored_turns` and `too_long`.
    """
    reading = split_into_sections(reading, {"data": ReadingSettings})["data"]
    if against is not None:
        if find_task(data) or routing != "causal":
            raise TarryError("against compares causal predictions on text; give files, and leave out --teacher")
        check_comparable(model, against)
    if task := find_task(data):
        if (context, max_tokens, text_field) != (None, None, "text"):
            raise TarryError("context, max_tokens and text_field have no effect on a task; add ,examples=N to its name")
        if reading:
            raise TarryError(f"{min(reading)} has no effect on a task; leave it out")
        if samples is not None or seed:
            raise TarryError("samples and seed apply to text, not to a task; leave them out")
        return evaluate_task(model, task, budget, routing, hold, progress)
    if samples is not None:
        check_samples(samples)
    if samples is not None and routing != "causal":
        raise TarryError('samples are always routed causally; leave out --teacher, or routing="teacher"')
    read_rows = partial(text_rows, model, data, context, max_tokens, text_field=text_field, **reading)
    options: dict[str, Any] = {"budget": budget, "hold": hold, "seed": seed, "progress": progress}
    divergence = None if against is None else divergence_from(against, model, read_rows(), **options)
    result = replace(score_rows(model, read_rows(), routing=routing, **options), against=divergence)
    if samples is None:
        return result

    monte_carlo = MonteCarlo(model, samples, seed, budget, hold)
    # A hook disables the native kernels, so one is attached only if the model has latents to record.
    posterior = PosteriorMeans() if has_latents(model, next(read_rows())) else None
    uncertainty = monte_carlo.mean_metrics(read_rows(), posterior, progress)
    latents = None if posterior is None else describe_latents(monte_carlo, posterior, read_rows())
    return replace(result, uncertainty=uncertainty, latents=latents)


def evaluate_task(
    model: Model,
    task: Task,
    budget: float | None = None,
    routing: Routing = "causal",
    hold: bool = False,
    progress: bool = False,
) -> Evaluation:
    if not isinstance(task, KnowledgeGraph):
        return score_task(model, task, budget, routing, hold, progress)
    if routing != "causal":
        raise TarryError(
            'multiple-choice options are always scored causally; leave out --teacher, or routing="teacher"'
        )
    return score_graph(model, task, budget, hold)

"""`tarry.evaluate`."""

from dataclasses import replace
from functools import partial

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths
from tarry.data.tasks import find_task
from tarry.data.tasks.knowledge import KnowledgeGraph
from tarry.data.tasks.task import Task
from tarry.errors import TarryError
from tarry.evaluation.answers import score_task
from tarry.evaluation.choices import score_graph
from tarry.evaluation.ensemble import check_samples
from tarry.evaluation.latents import LatentMeans, describe_latents, has_latents
from tarry.evaluation.results import Evaluation
from tarry.evaluation.rows import text_rows
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.uncertainty import Passes
from tarry.model.decoder import Routing


def evaluate(
    model: Model,
    data: Paths,
    *,
    budget: float | None = None,
    hold: bool = False,
    context: int | None = None,
    max_tokens: int | None = None,
    routing: Routing = "causal",
    text_field: str = "text",
    samples: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Evaluation:
    """Score the first `max_tokens` of some files in windows of `context` tokens that do not overlap.

    `routing="teacher"` selects as training does. It sees the future, so its loss is only a diagnostic.
    A task, such as `task:addition`, is scored on its answers, by difficulty.
    `samples` adds the `uncertainty` of that many passes with independent noise, and any `latents`.
    """
    if task := find_task(data):
        if (context, max_tokens, text_field) != (None, None, "text"):
            raise TarryError("context, max_tokens and text_field have no effect on a task; add ,examples=N to its name")
        if samples is not None or seed:
            raise TarryError("samples and seed apply to text, not to a task; leave them out")
        return evaluate_task(model, task, budget, routing, hold, progress)
    if samples is not None:
        check_samples(samples)
    if samples is not None and routing != "causal":
        raise TarryError("samples are always routed causally; leave the teacher out")
    rows = partial(text_rows, model, data, context, max_tokens, text_field)
    result = score_rows(model, rows(), budget, routing, hold=hold, seed=seed, progress=progress)
    if samples is None:
        return result
    passes = Passes(model, samples, seed, budget, hold)
    means = LatentMeans() if has_latents(passes, next(rows())) else None  # a tap takes the kernels away
    result = replace(result, uncertainty=passes.measure(rows(), means, progress))
    return result if means is None else replace(result, latents=describe_latents(passes, means, rows()))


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
        raise TarryError("options are scored with a cache, and so causally; leave the teacher out")
    return score_graph(model, task, budget, hold)

"""`tarry.evaluate` scores a model on text or on a generated task."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from tarry.checkpoint.model import AnyModel, Model, as_decoder
from tarry.data.reading import ReadingSettings
from tarry.data.sources import Paths, TextSource
from tarry.data.tasks import find_task
from tarry.data.tasks.knowledge import KnowledgeGraph
from tarry.data.tasks.task import Task
from tarry.data.tasks.trees import TreeTask
from tarry.devices import with_standard_defaults
from tarry.errors import TarryError
from tarry.evaluation.answers import score_task
from tarry.evaluation.choices import score_graph
from tarry.evaluation.divergence import check_comparable, divergence_from
from tarry.evaluation.ensemble import check_samples
from tarry.evaluation.induction import parser_of, task_of
from tarry.evaluation.latents import PosteriorMeans, describe_latents, has_latents
from tarry.evaluation.results import Evaluation
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.tree_scores import first_sentences, task_sentences, with_tree_scores
from tarry.evaluation.uncertainty import MonteCarlo
from tarry.evaluation.windows import reading_settings, text_rows
from tarry.model.decoder import Routing
from tarry.model.plain.network import ConstituencyParser
from tarry.settings import split_into_sections
from tarry.spec.lookup import spec_of

logger = logging.getLogger(__name__)


@with_standard_defaults
def evaluate(
    model: AnyModel,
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
    against: AnyModel | None = None,
    **reading: Any,
) -> Evaluation:
    """Scores the first `max_tokens` tokens of `data`, in non-overlapping windows of `context` tokens.

    `routing="teacher"` is the top-k routing of training. It sees future tokens, so its loss is only a diagnostic.
    A task, such as `task:addition`, is scored on its answers, at each level of difficulty.
    `samples` runs that many forward passes with independent noise, which fills in `uncertainty` and any `latents`.
    `against` is a base model, from whose predictions the divergence is measured.
    Conversations are scored one by one, on the assistant's turns. `reading` takes the data settings `encoding`,
    `chat_template`, `scored_turns`, `too_long` and `read_trees`.
    A model that induces trees is also scored on those of a treebank or a task.
    """
    reading = split_into_sections(reading, {"data": ReadingSettings})["data"]
    spec = spec_of(model.config)
    spec.check_routing(model, hold, is_teacher=routing == "teacher" and not samples)
    if against is not None:
        if find_task(data) or routing != "causal":
            raise TarryError("against compares causal predictions on text; give files, and leave out --teacher")
        check_comparable(as_decoder(model, "against"), as_decoder(against, "against"))
    if task := find_task(data):
        if (context, max_tokens, text_field) != (None, None, "text"):
            raise TarryError("context, max_tokens and text_field have no effect on a task; add ,examples=N to its name")
        if reading:
            raise TarryError(f"{min(reading)} has no effect on a task; leave it out")
        if samples is not None or seed:
            raise TarryError("samples and seed apply to text, not to a task; leave them out")
        return evaluate_task(model, task, budget, routing, hold, progress)
    if samples is not None:
        model = as_decoder(model, "samples")
        check_samples(samples)
    if samples is not None and routing != "causal":
        raise TarryError('samples are always routed causally; leave out --teacher, or routing="teacher"')
    read_rows = partial(text_rows, model, data, context, max_tokens, text_field=text_field, **reading)
    options: dict[str, Any] = {"budget": budget, "hold": hold, "seed": seed, "progress": progress}
    spec.check_text(model)
    divergence = None
    if against is not None:
        divergence = divergence_from(cast(Model, against), cast(Model, model), read_rows(), **options)
    result = replace(score_rows(model, read_rows(), routing=routing, **options), against=divergence)
    if parser_of(model) and not task_of(model):  # A parser of sentences is also scored on any treebank.
        source = TextSource(data, reading_settings(model, {"text_field": text_field, **reading}), max_tokens)
        result = _with_treebank_scores(result, model, source, max_tokens, seed)
    if samples is None:
        return result

    model = cast(Model, model)
    monte_carlo = MonteCarlo(model, samples, seed, budget, hold)
    # A hook disables the native kernels, so one is attached only if the model has latents to record.
    posterior = PosteriorMeans() if has_latents(model, next(read_rows())) else None
    uncertainty = monte_carlo.mean_metrics(read_rows(), posterior, progress)
    latents = None if posterior is None else describe_latents(monte_carlo, posterior, read_rows())
    return replace(result, uncertainty=uncertainty, latents=latents)


def _with_treebank_scores(
    result: Evaluation, model: AnyModel, source: TextSource, max_tokens: int | None, seed: int
) -> Evaluation:
    wants_spans = isinstance(parser_of(model), ConstituencyParser)
    read = list(first_sentences((x for treebank in source.treebanks for x in treebank.sentences()), max_tokens))
    sentences = [sentence for sentence in read if (sentence.spans if wants_spans else sentence.heads) is not None]
    if len(sentences) < len(read):
        kind = "constituents, as in a .mrg file" if wants_spans else "dependencies, as in a .conllu file"
        message = "%s induces %s; %d of the %d sentences have none, and count only towards the loss"
        logger.warning(message, model.config.method, kind, len(read) - len(sentences), len(read))
    return with_tree_scores(result, model, sentences, seed) if sentences else result


def evaluate_task(
    model: AnyModel,
    task: Task,
    budget: float | None = None,
    routing: Routing = "causal",
    hold: bool = False,
    progress: bool = False,
) -> Evaluation:
    spec_of(model.config).check_task(model.config, task)
    if not isinstance(task, KnowledgeGraph):
        result = score_task(model, task, budget, routing, hold, progress)
        if isinstance(task, TreeTask) and parser_of(model) and task_of(model):
            return with_tree_scores(result, model, task_sentences(task))
        return result
    if routing != "causal":
        raise TarryError(
            'multiple-choice options are always scored causally; leave out --teacher, or routing="teacher"'
        )
    return score_graph(as_decoder(model, "the knowledge task"), task, budget, hold)

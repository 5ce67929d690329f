"""Scoring the knowledge graph's questions by multiple choice."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.tasks.entropy import search_entropy
from tarry.data.tasks.knowledge import OPTIONS, KnowledgeGraph, Question
from tarry.data.tasks.rows import ABSENT, TaskRows, inputs_of
from tarry.data.tasks.task import UNSCORED, Example
from tarry.evaluation.answers import score_answers
from tarry.evaluation.results import Evaluation

QUESTIONS_AT_ONCE = 50


def score_graph(model: Model, task: KnowledgeGraph, budget: float | None, hold: bool) -> Evaluation:
    """`accuracy` is on unseen triples. The same test on training triples measures memorisation."""
    encoder, unseen, hard = (
        TaskRows(task, model.require_tokenizer()),
        task.questions("test"),
        task.questions("test", True),
    )
    on_unseen, on_hard, on_seen = (
        option_losses(model, encoder, own, budget, hold) for own in (unseen, hard, task.questions("training"))
    )
    graph = {
        "questions": len(unseen),
        "answer_loss": float(on_unseen[:, 0].mean()),
        "memorised": _share_won(-on_seen),
        "by_frequency": _share_won(torch.tensor([question.frequencies for question in unseen])),
        "among_plausible": _share_won(-on_hard),
        "by_frequency_among_plausible": _share_won(torch.tensor([question.frequencies for question in hard])),
        "search_entropy": search_entropy(task.knowledge.splits["training"]),
    }
    answers = encoder.of([question.options[0] for question in unseen], answer_alone=True)
    return replace(score_answers(model, answers, budget, hold=hold), accuracy=_share_won(-on_unseen), graph=graph)


@torch.no_grad()
def option_losses(
    model: Model, encoder: TaskRows, questions: Sequence[Question], budget: float | None = None, hold: bool = False
) -> Tensor:
    """[questions, OPTIONS], in nats. A question's options share one cached pass over its prompt."""
    losses, opening = [], len(model.require_tokenizer().start_ids)
    for start in range(0, len(questions), QUESTIONS_AT_ONCE):
        own, cache = questions[start : start + QUESTIONS_AT_ONCE], model.new_cache()
        shared = [question.options[0].prompt[:-1] for question in own]  # its last token predicts the answer's first
        prompts = encoder.of([Example(text, UNSCORED * len(text)) for text in shared])
        model(*inputs_of(prompts), budget, cache, "none", hold=hold)

        endings = [Example(x.text[-len(x.answer) :], x.answer) for question in own for x in question.options]
        rows = encoder.of(endings)[:, opening:].to(model.device)
        cache = cache.select_rows(torch.arange(len(own)).repeat_interleave(OPTIONS))
        logits = model(*inputs_of(rows), budget, cache, hold=hold).logits
        each = F.cross_entropy(logits.float().mT, rows[..., 1], ignore_index=ABSENT, reduction="none")
        losses.append(each.sum(1).view(-1, OPTIONS))
    return torch.cat(losses)


def _share_won(scores: Tensor) -> float:
    """By the first of each row of scores. Those that tie share the win."""
    best = scores == scores.amax(1, keepdim=True)
    return float((best[:, 0] / best.sum(1).clamp(min=1)).mean())

"""Scores a model on the knowledge-graph task, by multiple choice."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import ABSENT, inputs_of
from tarry.data.tasks.encoding import TaskRows
from tarry.data.tasks.entropy import search_entropy
from tarry.data.tasks.knowledge import OPTIONS, KnowledgeGraph, Question
from tarry.data.tasks.task import UNSCORED, Example
from tarry.evaluation.answers import score_answers
from tarry.evaluation.results import Evaluation

QUESTIONS_PER_BATCH = 50


def score_graph(model: Model, task: KnowledgeGraph, budget: float | None, hold: bool) -> Evaluation:
    """`accuracy` is measured on unseen triples. The same test on training triples measures memorisation."""
    encoder = TaskRows(task, model.require_tokenizer())
    unseen, plausible = task.questions("test"), task.questions("test", plausible=True)
    unseen_losses = option_losses(model, encoder, unseen, budget, hold)
    plausible_losses = option_losses(model, encoder, plausible, budget, hold)
    training_losses = option_losses(model, encoder, task.questions("training"), budget, hold)
    graph = {
        "questions": len(unseen),
        "answer_loss": float(unseen_losses[:, 0].mean()),
        "memorised": _choice_accuracy(-training_losses),
        "by_frequency": _frequency_baseline(unseen),
        "among_plausible": _choice_accuracy(-plausible_losses),
        "by_frequency_among_plausible": _frequency_baseline(plausible),
        "search_entropy": search_entropy(task.knowledge.splits["training"]),
    }
    answers = encoder.of([question.options[0] for question in unseen], answer_alone=True)
    result = score_answers(model, answers, budget, hold=hold)
    return replace(result, accuracy=_choice_accuracy(-unseen_losses), graph=graph)


@torch.no_grad()
def option_losses(
    model: Model, encoder: TaskRows, questions: Sequence[Question], budget: float | None = None, hold: bool = False
) -> Tensor:
    """Returns each option's loss in nats, as [questions, OPTIONS]. A question's options share its prompt's cache."""
    losses, bos_length = [], len(model.require_tokenizer().start_ids)
    for start in range(0, len(questions), QUESTIONS_PER_BATCH):
        batch, cache = questions[start : start + QUESTIONS_PER_BATCH], model.new_cache()
        # A prompt's last token is fed with each option, because it predicts the option's first token.
        prefixes = [question.options[0].prompt[:-1] for question in batch]
        prompts = encoder.of([Example(text, UNSCORED * len(text)) for text in prefixes])
        model(*inputs_of(prompts), budget, cache, "none", hold=hold)

        options = [option for question in batch for option in question.options]
        endings = [Example(option.text[-len(option.answer) :], option.answer) for option in options]
        rows = encoder.of(endings)[:, bos_length:].to(model.device)
        cache = cache.select_rows(torch.arange(len(batch)).repeat_interleave(OPTIONS))
        logits = model(*inputs_of(rows), budget, cache, hold=hold).logits
        token_losses = F.cross_entropy(logits.float().mT, rows[..., 1], ignore_index=ABSENT, reduction="none")
        losses.append(token_losses.sum(1).view(-1, OPTIONS))
    return torch.cat(losses)


def _frequency_baseline(questions: Sequence[Question]) -> float:
    """Returns the accuracy of always choosing the tail that is most frequent with the relation in training."""
    return _choice_accuracy(torch.tensor([question.frequencies for question in questions]))


def _choice_accuracy(scores: Tensor) -> float:
    """Returns how often the first option, which is the correct one, scores highest. Tied options share the credit."""
    is_best = scores == scores.amax(1, keepdim=True)
    return float((is_best[:, 0] / is_best.sum(1).clamp(min=1)).mean())

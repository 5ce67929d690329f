"""Scores a model on a generated task. Only the tokens of the answers count."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import AnyModel
from tarry.data.rows import ABSENT, inputs_of
from tarry.data.tasks.encoding import TaskRows
from tarry.data.tasks.task import Marking, Task
from tarry.evaluation.results import Evaluation, EvaluationTotals
from tarry.evaluation.windows import TOKENS_PER_BATCH
from tarry.model.decoder import Routing
from tarry.progress import progress_bar


def score_task(
    model: AnyModel, task: Task, budget: float | None, routing: Routing, hold: bool, progress: bool
) -> Evaluation:
    """Scores each level of the task, and then a longer one. The overall figures leave the longer level out."""
    cases = [(variant, level) for variant in (task, task.longer()) for level in variant.levels]
    encoder, overall = TaskRows(task, model.require_tokenizer()), EvaluationTotals(model, budget, routing)
    levels: list[dict[str, Any]] = []
    with progress_bar("scoring", len(cases), show=progress) as advance:
        for variant, level in cases:
            examples, is_longer = variant.held_out(level, "test", task.examples), variant is not task
            totals = EvaluationTotals(model, budget, routing)
            rows = encoder.of(examples, answer_alone=True)
            accuracy = _accuracy(rows, task.marking, hold, [totals] if is_longer else [totals, overall])
            answers = [example.answer for example in examples]
            answer_counts = Counter("".join(answers) if task.marking == "each" else answers)
            levels.append(
                {
                    "level": level,
                    "longer": is_longer,
                    "accuracy": accuracy,
                    "majority": max(answer_counts.values()) / answer_counts.total(),
                    "loss": totals.result().loss,
                    "budget_realised": totals.cost.budget,
                    "mean_length": totals.cost.tokens / len(examples),
                }
            )
            advance(len(levels), "")
    accuracy = sum(row["accuracy"] for row in levels if not row["longer"]) / len(task.levels)
    return replace(overall.result(), accuracy=accuracy, levels=levels)


def score_answers(
    model: AnyModel, rows: Tensor, budget: float | None = None, marking: Marking = "whole", hold: bool = False
) -> Evaluation:
    """Scores encoded examples. A multiple-choice task gets no accuracy here, because many answers can be correct."""
    totals = EvaluationTotals(model, budget, "causal")
    accuracy = _accuracy(rows, marking, hold, [totals])
    return replace(totals.result(), accuracy=None if marking == "choice" else accuracy)


@torch.no_grad()
def _accuracy(rows: Tensor, marking: Marking, hold: bool, all_totals: list[EvaluationTotals]) -> float:
    """Returns the accuracy, and adds the loss and cost to each of `all_totals`, the first of which must be empty.

    An answer is correct if each token is the argmax under teacher forcing, so that greedy decoding would produce it.
    With the marking "each", every target token counts as an answer by itself.
    """
    first = all_totals[0]
    model, correct = first.model, 0
    for batch in rows.to(model.device).split(max(1, TOKENS_PER_BATCH // rows.shape[1])):
        output = model(*inputs_of(batch), budget=first.budget, logits="none", hold=hold, routing=first.routing)
        has_target = batch[..., 1] != ABSENT
        head = model.head_at(first.budget) if first.routing == "causal" else model.head
        logits, targets = head(output.hidden[has_target]).float(), batch[..., 1][has_target]
        is_wrong = logits.argmax(-1) != targets
        if marking != "each":
            is_wrong = has_target.masked_scatter(has_target, is_wrong).any(1)  # one wrong token fails the whole row
        correct += int((~is_wrong).sum())
        loss_sum = float(F.cross_entropy(logits, targets, reduction="sum"))
        for totals in all_totals:
            totals.add(output, len(targets), loss_sum)
    return correct / (first.scored_tokens if marking == "each" else len(rows))

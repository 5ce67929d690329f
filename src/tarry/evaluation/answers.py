"""Scoring a generated task, on its answers alone."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.tasks.rows import ABSENT, TaskRows, inputs_of
from tarry.data.tasks.task import Marking, Task
from tarry.evaluation.results import Evaluation, Tally
from tarry.evaluation.rows import TOKENS_AT_ONCE
from tarry.model.decoder import Routing
from tarry.progress import progress_bar


def score_task(
    model: Model, task: Task, budget: float | None, routing: Routing, hold: bool, progress: bool
) -> Evaluation:
    """The totals are of the task's own levels. `levels` has each of those, and then the longer test."""
    cases = [(own, level) for own in (task, task.longer()) for level in own.levels]
    encoder, total, levels = TaskRows(task, model.require_tokenizer()), Tally(model, budget, routing), []
    with progress_bar("scoring", len(cases), show=progress) as advance:
        for own, level in cases:
            examples, tally = own.held_out(level, "test", task.examples), Tally(model, budget, routing)
            tallies = [tally, total] if own is task else [tally]
            row: dict[str, Any] = {"level": level, "longer": own is not task}
            row["accuracy"] = _accuracy(encoder.of(examples, answer_alone=True), task.marking, hold, *tallies)
            answers = [example.answer for example in examples]
            counts = Counter("".join(answers) if task.marking == "each" else answers)
            row["majority"] = max(counts.values()) / counts.total()
            row |= {"loss": tally.result().loss, "budget_realised": tally.cost.budget}
            levels.append(row | {"mean_length": tally.cost.tokens / len(examples)})
            advance(len(levels), "")
    accuracy = sum(row["accuracy"] for row in levels if not row["longer"]) / len(task.levels)
    return replace(total.result(), accuracy=accuracy, levels=levels)


def score_answers(
    model: Model, rows: Tensor, budget: float | None = None, marking: Marking = "whole", hold: bool = False
) -> Evaluation:
    tally = Tally(model, budget, "causal")
    accuracy = _accuracy(rows, marking, hold, tally)
    return replace(tally.result(), accuracy=None if marking == "choice" else accuracy)  # that has many right answers


@torch.no_grad()
def _accuracy(rows: Tensor, marking: Marking, hold: bool, *tallies: Tally) -> float:
    """An answer is right if each token is the likeliest after the right ones, just as in greedy decoding."""
    model, budget, routing, right = tallies[0].model, tallies[0].budget, tallies[0].routing, 0
    for batch in rows.to(model.device).split(max(1, TOKENS_AT_ONCE // rows.shape[1])):
        output = model(*inputs_of(batch), budget=budget, logits="none", hold=hold, routing=routing)
        scored = batch[..., 1] != ABSENT
        logits, targets = model.head(output.hidden[scored]).float(), batch[..., 1][scored]
        wrong = logits.argmax(-1) != targets
        right += int((~(wrong if marking == "each" else scored.masked_scatter(scored, wrong).any(1))).sum())
        for tally in tallies:
            tally.add(output, len(targets), float(F.cross_entropy(logits, targets, reduction="sum")))
    return right / (tallies[0].predicted if marking == "each" else len(rows))

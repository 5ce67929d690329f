"""What a run learns from and is judged on: text, or a generated task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.tasks.rows import ABSENT, TaskRows, inputs_of
from tarry.evaluation.answers import score_answers
from tarry.evaluation.scoring import Scorer, score_rows
from tarry.model.core.losses import cross_entropy, mean_head_loss
from tarry.model.output import Output
from tarry.training.corpus import Corpus

# The model, a batch and the step's seed -> the mean loss, and the pass that gave it.
Objective = Callable[[Model, Tensor, int], tuple[Tensor, Output]]


def next_token_loss(model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
    output = model(rows[:, :-1], logits="none", routing="teacher", seed=seed)
    return cross_entropy(model.head, output.hidden.flatten(0, 1), rows[:, 1:].flatten()), output


def answer_loss(model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
    """Every example counts the same, however many targets it has."""
    output, scored = model(*inputs_of(rows), logits="none", routing="teacher", seed=seed), rows[..., 1] != ABSENT
    targets, weights = rows[..., 1][scored], (scored / scored.sum(1, keepdim=True))[scored] * scored.sum() / len(rows)

    def weighted(logits: Tensor, at: slice) -> Tensor:
        return (F.cross_entropy(logits, targets[at], reduction="none") * weights[at]).sum()

    return mean_head_loss(model.head, output.hidden[scored], weighted), output


@dataclass(frozen=True)
class TrainingData:
    batch: Callable[[int, int, int], Tensor]  # the step, the number of rows and the seed
    row_length: int  # inputs in a row; for a task, on average
    objective: Objective
    validation: Tensor
    score: Scorer
    calibration: tuple[Tensor, Tensor | None]  # ids and their mask
    timed: Tensor  # ids [rows, time] to measure speed on

    @staticmethod
    def of_text(corpus: Corpus, objective: Objective = next_token_loss) -> "TrainingData":
        training, calibration, validation = corpus
        inputs = calibration[:, :-1], None
        return TrainingData(training.batch, training.length - 1, objective, validation, score_rows, inputs, validation)

    @staticmethod
    def of_task(rows: TaskRows, held_out_tokens: int) -> "TrainingData":
        calibration, validation = rows.held_out(held_out_tokens)
        ids, mask = inputs_of(calibration)
        length, timed = round(int(mask.sum()) / len(ids)), ids[mask].repeat(2)[None, : max(2, ids.shape[1])]
        score = partial(score_answers, marking=rows.task.marking)
        return TrainingData(rows.batch, length, answer_loss, validation, score, (ids, mask), timed)

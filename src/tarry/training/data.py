"""The batches, loss and held-out rows of a run, which come from text or from a generated task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model, PlainModel
from tarry.data.rows import ABSENT, Batch, inputs_of, unpadded_row
from tarry.data.tasks.rows import TaskRows
from tarry.evaluation.answers import score_answers
from tarry.evaluation.scoring import Scorer, score_rows
from tarry.model.core.losses import cross_entropy, mean_head_loss
from tarry.model.output import Output
from tarry.training.corpus import Corpus

# An objective takes the model, a batch and the step's seed. It returns the mean loss and the model's output.
Objective = Callable[[Any, Tensor, int], tuple[Tensor, Output]]
Forward = Callable[[Model, Batch, int], Output]  # It takes the step's seed too.


def training_forward(model: Model, batch: Batch, seed: int) -> Output:
    """Routing may be non-causal, such as top-k, and auxiliary losses are added."""
    return model(batch.ids, batch.mask, logits="none", routing="teacher", seed=seed)


def next_token_loss(
    model: Model, rows: Tensor, seed: int, forward: Forward = training_forward
) -> tuple[Tensor, Output]:
    """The head runs only on the tokens that have a target."""
    batch = Batch.of(rows)
    output = forward(model, batch, seed)
    return cross_entropy(model.head, batch.scored(output.hidden), batch.targets), output


def plain_loss(model: PlainModel, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
    """A plain module defines its own loss. Its noise comes from the global generator, which the trainer seeds."""
    batch = Batch.of(rows)
    left_lengths = rows[..., 2] if rows.shape[2:] == (3,) else None
    losses, output = model.token_losses(batch.ids, batch.mask, batch.all_targets(), left_lengths)
    return losses.mean(), output


def count_targets(rows: Tensor) -> int:
    return len(Batch.of(rows).targets)


def answer_loss(model: Model, rows: Tensor, seed: int, forward: Forward = training_forward) -> tuple[Tensor, Output]:
    """The cross-entropy of a task's targets. Every example counts equally, however many targets it has."""
    output = forward(model, Batch.of(rows), seed)
    has_target = rows[..., 1] != ABSENT
    targets = rows[..., 1][has_target]
    share_of_example = (has_target / has_target.sum(1, keepdim=True))[has_target]
    weights = share_of_example * has_target.sum() / len(rows)  # These have a mean of 1.

    def weighted_loss(logits: Tensor, chunk: slice) -> Tensor:
        return (F.cross_entropy(logits, targets[chunk], reduction="none") * weights[chunk]).sum()

    return mean_head_loss(model.head, output.hidden[has_target], weighted_loss), output


@dataclass(frozen=True)
class TrainingData:
    batch: Callable[[int, int, int], Tensor]  # (step, batch size, seed) -> rows
    row_length: int  # input tokens in a row; for conversations or a task, their mean
    objective: Objective
    validation: Tensor  # held-out rows, in the form that `score` takes
    score: Scorer
    calibration: tuple[Tensor, Tensor | None]  # held-out input ids and their attention mask
    timed: Tensor  # ids [batch, time] on which decoding speed is measured
    loss_terms: Callable[[Tensor], int] = len  # what the objective's mean over these rows is proportional to
    rows: float = math.inf  # in an epoch

    @staticmethod
    def from_corpus(corpus: Corpus, objective: Objective = next_token_loss) -> "TrainingData":
        return TrainingData(
            batch=corpus.training.batch,
            row_length=corpus.training.length - 1,
            objective=objective,
            validation=corpus.validation,
            score=score_rows,
            calibration=corpus.calibration_inputs(),
            timed=corpus.timed_rows(),
            loss_terms=count_targets,
            rows=len(corpus.training),
        )

    @staticmethod
    def from_task(rows: TaskRows, held_out_tokens: int) -> "TrainingData":
        calibration, validation = rows.held_out(held_out_tokens)
        ids, mask = inputs_of(calibration)
        return TrainingData(
            batch=rows.batch,
            row_length=round(int(mask.sum()) / len(ids)),
            objective=answer_loss,
            validation=validation,
            score=partial(score_answers, marking=rows.task.marking),
            calibration=(ids, mask),
            timed=unpadded_row(ids, mask),
        )

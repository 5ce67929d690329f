"""The batches, loss and held-out rows of a run, which come from text or from a generated task."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from tarry.data.rows import inputs_of, unpadded_row
from tarry.data.tasks.encoding import TaskRows
from tarry.evaluation.answers import score_answers
from tarry.evaluation.scoring import Scorer, score_rows
from tarry.spec.objectives import LossTerms, Objective, count_targets
from tarry.training.corpus import Corpus


@dataclass(frozen=True)
class TrainingData:
    batch: Callable[[int, int, int], Tensor]  # (step, batch size, seed) -> rows
    row_length: int  # input tokens in a row; for conversations or a task, their mean
    objective: Objective
    validation: Tensor  # held-out rows, in the form that `score` takes
    score: Scorer
    calibration: tuple[Tensor, Tensor | None]  # held-out input ids and their attention mask
    timed: Tensor  # ids [batch, time] on which decoding speed is measured
    loss_terms: LossTerms
    rows: float = math.inf  # in an epoch

    def sample(self, tokens: int) -> Tensor:
        """Training rows of about this many tokens."""
        return self.batch(0, max(1, tokens // self.row_length), 0)

    @staticmethod
    def from_corpus(corpus: Corpus, objective: Objective, loss_terms: LossTerms = count_targets) -> "TrainingData":
        return TrainingData(
            batch=corpus.training.batch,
            row_length=corpus.training.length - 1,
            objective=objective,
            validation=corpus.validation,
            score=score_rows,
            calibration=corpus.calibration_inputs(),
            timed=corpus.timed_rows(),
            loss_terms=loss_terms,
            rows=len(corpus.training),
        )

    @staticmethod
    def from_task(rows: TaskRows, held_out_tokens: int, objective: Objective, loss_terms: LossTerms) -> "TrainingData":
        calibration, validation = rows.held_out(held_out_tokens)
        ids, mask = inputs_of(calibration)
        return TrainingData(
            batch=rows.batch,
            row_length=round(int(mask.sum()) / len(ids)),
            objective=objective,
            loss_terms=loss_terms,
            validation=validation,
            score=partial(score_answers, marking=rows.task.marking),
            calibration=(ids, mask),
            timed=unpadded_row(ids, mask),
        )

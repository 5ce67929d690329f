"""Text that needs recall, made from any text: a row ends by quoting its own earlier spans, out of order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import ABSENT, Batch
from tarry.model.output import Output
from tarry.spec.objectives import Objective

SPAN = 8  # tokens in a quotation


def with_quotations(ids: Tensor, share: float) -> Tensor:
    """Returns ids [batch, time] in which the last `share` of each row repeats the spans before it, latest first.

    The distance to the original differs for every span, so a model has to find it by its content.
    """
    result = ids.clone()
    for row in result:
        length = int((row != ABSENT).sum())
        if quoted := int(share * length):
            start = length - quoted
            row[start:length] = torch.cat(row[start - quoted : start].split(SPAN)[::-1])
    return result


@dataclass(frozen=True)
class OnQuotations:
    """A distillation objective, applied to rows with quotations. It needs no targets, so every token is scored."""

    objective: Objective
    share: float

    def __call__(self, model: Model, rows: Tensor, seed: int) -> tuple[Tensor, Output]:
        if not self.share:
            return self.objective(model, rows, seed)
        if rows.ndim == 2:
            return self.objective(model, with_quotations(rows, self.share), seed)
        ids = with_quotations(Batch.of(rows).ids, self.share)
        return self.objective(model, torch.stack([ids, ids], dim=-1), seed)

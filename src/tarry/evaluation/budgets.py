"""What each budget buys: loss, decoding speed and cache size, side by side."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.results import Evaluation
from tarry.evaluation.scoring import Scorer, score_rows
from tarry.evaluation.timing import Contender, race, warm_up
from tarry.progress import progress_bar

ROUND_BUDGETS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)

Entrant = tuple[Model, float | None]


@dataclass(frozen=True)
class BudgetRow:
    budget_requested: float | None  # None for the base
    budget_realised: float
    loss: float
    perplexity: float
    kv_bytes_per_token: float
    tokens_per_second: float  # decoding at batch 1
    path: str
    accuracy: float | None  # on a task


def budget_table(
    model: Model,
    rows: Tensor,
    timed_tokens: int,
    progress: bool = False,
    base: tuple[Model, Evaluation] | None = None,
    score: Scorer = score_rows,
    timed_rows: Tensor | None = None,
) -> list[BudgetRow]:
    """At each round budget that the model reaches, on held-out rows [batch, time]; first the base, if given."""
    contenders: list[Entrant] = [(model, budget) for budget in ROUND_BUDGETS if budget >= model.budget_range[0]]
    with progress_bar("measuring budgets", len(contenders) + 1, show=progress) as advance:
        scores = []
        for _, budget in contenders:
            scores.append(score(model, rows, budget))
            advance(len(scores), "")
        timed = [(base[0], None), *contenders] if base else contenders
        speeds = _decoding_speeds(timed, rows if timed_rows is None else timed_rows, timed_tokens)
        advance(len(contenders) + 1, "")
    return [
        BudgetRow(budget, s.budget_realised, s.loss, s.perplexity, s.kv_bytes_per_token, *speed, s.accuracy)
        for (_, budget), s, speed in zip(timed, [base[1], *scores] if base else scores, speeds, strict=True)
    ]


def _decoding_speeds(entrants: Sequence[Entrant], rows: Tensor, tokens: int) -> list[tuple[float, str]]:
    length = min(rows.shape[1] - 1, max(1, tokens // 4), 64)
    rounds = rows[torch.arange(max(1, tokens // length)) % len(rows), None, : 1 + length]
    contenders = [Contender(*entrant) for entrant in entrants]
    for contender in contenders:
        warm_up(contender, rows[:1, :2], context=1)
    times = race(contenders, rounds, context=1)
    return [(length / statistics.median(t.decode), c.steps[-1].path) for c, t in zip(contenders, times, strict=True)]

"""Measures loss, decoding speed and cache size at several budgets, for the table that ends a run."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.results import Evaluation
from tarry.evaluation.scoring import Scorer
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up
from tarry.progress import progress_bar

ModelAtBudget = tuple[Model, float | None]


@dataclass(frozen=True)
class BudgetRow:
    budget_requested: float | None  # None for the base model
    budget_realised: float
    loss: float
    perplexity: float
    kv_bytes_per_token: float
    tokens_per_second: float  # when decoding at batch size 1
    path: str  # the execution path: native or pytorch
    accuracy: float | None = None  # only on a task
    kl_divergence: float | None = None  # from the base, in a retrofit's rows


def budget_table(
    model: Model,
    rows: Tensor,
    timed_tokens: int,
    progress: bool,
    base: tuple[Model, Evaluation] | None = None,
    *,
    score: Scorer,
    timed_rows: Tensor,
) -> list[BudgetRow]:
    """Measures the model on held-out `rows` [batch, time], at each of its method's `table_budgets` that it can reach.

    `base` is the model that was retrofitted, with its scores. If it is given, it makes the first row of the table.
    """
    budgets = [budget for budget in model.depth.table_budgets if budget >= model.budget_range[0]]
    cases: list[ModelAtBudget] = [(base[0], None)] if base else []
    scores = [base[1]] if base else []
    with progress_bar("measuring budgets", len(budgets) + 1, show=progress) as advance:
        for done, budget in enumerate(budgets, start=1):
            cases.append((model, budget))
            scores.append(score(model, rows, budget))
            advance(done, "")
        speeds = _decoding_speeds(cases, timed_rows, timed_tokens)
        advance(len(budgets) + 1, "")
    return [
        BudgetRow(
            budget_requested=requested,
            budget_realised=result.budget_realised,
            loss=result.loss,
            perplexity=result.perplexity,
            kv_bytes_per_token=result.kv_bytes_per_token,
            tokens_per_second=tokens_per_second,
            path=path,
            accuracy=result.accuracy,
            kl_divergence=(result.against or {}).get("kl_divergence"),
        )
        for (_, requested), result, (tokens_per_second, path) in zip(cases, scores, speeds, strict=True)
    ]


def _decoding_speeds(cases: Sequence[ModelAtBudget], rows: Tensor, tokens: int) -> list[tuple[float, str]]:
    """Returns the tokens per second and the execution path of each case, timed over about `tokens` tokens."""
    tokens_per_round = min(rows.shape[1] - 1, max(1, tokens // 4), 64)
    row_indices = torch.arange(max(1, tokens // tokens_per_round)) % len(rows)
    rounds = rows[row_indices, None, : 1 + tokens_per_round]
    timed_models = [TimedModel(model, budget) for model, budget in cases]
    for timed in timed_models:
        warm_up(timed, rows[:1, :2], context=1)
    return [
        (tokens_per_round / statistics.median(seconds.decode), timed.steps[-1].path)
        for timed, seconds in zip(timed_models, time_in_turns(timed_models, rounds, context=1), strict=True)
    ]

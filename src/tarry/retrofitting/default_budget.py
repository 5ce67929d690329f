"""Choose the lowest budget that keeps a retrofit's perplexity within a limit."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.results import Evaluation
from tarry.evaluation.scoring import score_rows
from tarry.training.data import count_targets

logger = logging.getLogger(__name__)

MIN_TOKENS = 2048  # In fewer, the rare tokens that a low budget ruins may not occur at all.
STANDARD_ERRORS = 2  # A budget's loss must stay within the limit with this margin added.


class TokenLosses:
    """One model's loss on each held-out token, by budget, so that the search repeats no pass of the budget table."""

    def __init__(self) -> None:
        self._by_budget: dict[float | None, list[float]] = {}

    def score(self, model: Model, rows: Tensor, budget: float | None) -> Evaluation:
        self._by_budget[budget] = []
        return score_rows(model, rows, budget, losses=self._by_budget[budget])

    def at(self, model: Model, rows: Tensor, budget: float) -> Tensor:
        if budget not in self._by_budget:
            self.score(model, rows, budget)
        return torch.tensor(self._by_budget[budget], dtype=torch.float64)


def lowest_budget_within(
    max_loss: float, model: Model, rows: Tensor, table: Sequence[Mapping[str, Any]], token_losses: TokenLosses
) -> float:
    """Find the lowest budget, in hundredths, whose perplexity is at most a fraction `max_loss` above the base's.

    `table` is the budget table on held-out `rows`, with the base first. The search is between two of its budgets.
    """
    if (tokens := count_targets(rows)) < MIN_TOKENS:
        logger.warning(
            "%d held-out tokens are too few to choose a budget, which takes %d, so the default is 1; "
            "set a budget, or start in a new folder with more text or a higher validation_tokens",
            tokens,
            MIN_TOKENS,
        )
        return 1.0
    base_row, *budget_rows = table
    limit, unrouted = base_row["loss"] + math.log1p(max_loss + 1e-6), token_losses.at(model, rows, 1)

    def upper_bound(percent: int) -> float:
        losses = token_losses.at(model, rows, percent / 100)
        return float(losses.mean() + STANDARD_ERRORS * (losses - unrouted).std() / math.sqrt(tokens))

    def next_guess(passing: int, failing: int) -> int:
        """The added loss grows about exponentially as the budget falls, so its log is interpolated."""
        if failing < lowest:
            return (passing + failing) // 2
        added = np.array([limit, upper_bound(passing), upper_bound(failing)]) - float(unrouted.mean())
        target, *ends = np.log(np.nan_to_num(added, nan=1).clip(1e-3))
        return min(max(round(np.interp(target, ends, [passing, failing])), failing + 1), passing - 1)

    lowest = math.ceil(100 * model.budget_range[0])
    failing = lowest - 1
    for passing, loss in sorted((round(100 * row["budget_requested"]), row["loss"]) for row in budget_rows):
        if loss <= limit and upper_bound(passing) <= limit:
            break
        failing = passing
    else:
        logger.warning("no budget is within %.3g%% of the base's perplexity; the default is 1", 100 * max_loss)
        return 1.0
    while passing - failing > 1:
        guess = next_guess(passing, failing)
        passing, failing = (guess, failing) if upper_bound(guess) <= limit else (passing, guess)
    return passing / 100

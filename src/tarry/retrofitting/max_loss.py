"""The lowest budget within a given loss of perplexity."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.scoring import score_rows

logger = logging.getLogger(__name__)


def lowest_budget_within(max_loss: float, model: Model, rows: Tensor, table: Sequence[Mapping[str, Any]]) -> float:
    """In hundredths, by bisection between the rows of the table that straddle the limit. The base's row is first."""
    limit = table[0]["perplexity"] * (1 + max_loss + 1e-6)
    measured = {round(100 * row["budget_requested"]): row["perplexity"] for row in table[1:]}
    if min(measured.values()) > limit:
        logger.warning("no budget is within %.3g%% of the base's perplexity; the default is 1", 100 * max_loss)
        return 1.0
    good = min(budget for budget, perplexity in measured.items() if perplexity <= limit)
    bad = max((budget for budget in measured if budget < good), default=math.ceil(100 * model.budget_range[0]) - 1)
    while good - bad > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if score_rows(model, rows, middle / 100).perplexity <= limit else (good, middle)
    return good / 100

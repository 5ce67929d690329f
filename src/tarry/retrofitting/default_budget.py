"""Choose the lowest budget that keeps a retrofit's KL divergence from its base, or its loss, within a limit."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from tarry.retrofitting.settings import RetrofitSettings

logger = logging.getLogger(__name__)

MIN_TOKENS = 2048  # In fewer, the rare tokens that a low budget ruins may not occur at all.
STANDARD_ERRORS = 2  # A budget's score must stay within the limit with this margin added.


class Limit(NamedTuple):
    score: Literal["kl_divergence", "loss"]  # a column of the budget table
    highest: float
    description: str


def requested_limit(settings: RetrofitSettings, base_loss: float) -> Limit | None:
    if settings.max_kl is not None:
        return Limit("kl_divergence", settings.max_kl, f"a KL divergence of {settings.max_kl:.3g} from the base")
    if settings.max_loss is not None:
        highest = base_loss + math.log1p(settings.max_loss + 1e-6)
        return Limit("loss", highest, f"{100 * settings.max_loss:.3g}% of the base's perplexity")
    return None


def lowest_budget_within(
    limit: Limit, scores_at: Callable[[float], Tensor], lowest_budget: float, table: Sequence[Mapping[str, Any]]
) -> float:
    """Find the lowest budget, in hundredths, at which the mean of the held-out tokens' scores is within the limit.

    `table` is the budget table on the same tokens, without the base. The search is between two of its budgets.
    """
    unrouted = scores_at(1)
    if len(unrouted) < MIN_TOKENS:
        logger.warning(
            "%d held-out tokens are too few to choose a budget, which takes %d, so the default is 1; "
            "set a budget, or start in a new folder with more text or a higher validation_tokens",
            len(unrouted),
            MIN_TOKENS,
        )
        return 1.0

    def upper_bound(percent: int) -> float:
        scores = scores_at(percent / 100)
        return float(scores.mean() + STANDARD_ERRORS * (scores - unrouted).std() / math.sqrt(len(scores)))

    def next_guess(passing: int, failing: int) -> int:
        """The added score grows about exponentially as the budget falls, so its log is interpolated."""
        if failing < lowest:
            return (passing + failing) // 2
        added = np.array([limit.highest, upper_bound(passing), upper_bound(failing)]) - float(unrouted.mean())
        target, *ends = np.log(np.nan_to_num(added, nan=1).clip(1e-3))
        return min(max(round(np.interp(target, ends, [passing, failing])), failing + 1), passing - 1)

    lowest = math.ceil(100 * lowest_budget)
    failing = lowest - 1
    # A score that was not measured rules out no budget.
    for passing, mean in sorted((round(100 * row["budget_requested"]), row[limit.score] or 0) for row in table):
        if mean <= limit.highest and upper_bound(passing) <= limit.highest:
            break
        failing = passing
    else:
        logger.warning("no budget is within %s; the default is 1", limit.description)
        return 1.0
    while passing - failing > 1:
        guess = next_guess(passing, failing)
        passing, failing = (guess, failing) if upper_bound(guess) <= limit.highest else (passing, guess)
    return passing / 100

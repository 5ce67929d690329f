"""What each budget buys: loss, decoding speed and cache size, side by side."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.scoring import score_rows
from tarry.progress import progress_bar

ROUND_BUDGETS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)


@dataclass(frozen=True)
class BudgetRow:
    budget_requested: float
    budget_realised: float
    loss: float
    perplexity: float
    kv_bytes_per_token: float
    tokens_per_second: float  # decoding at batch 1
    path: str


def budget_table(model: Model, rows: Tensor, timed_tokens: int, progress: bool = False) -> list[BudgetRow]:
    """At each round budget that the model reaches, on held-out rows [batch, time]."""
    budgets = [budget for budget in ROUND_BUDGETS if budget >= model.budget_range[0]]
    with progress_bar("measuring budgets", len(budgets) + 1, show=progress) as advance:
        scores = []
        for budget in budgets:
            scores.append(score_rows(model, rows, budget))
            advance(len(scores), "")
        speeds, path = _decoding_speeds(model, rows, budgets, timed_tokens)
        advance(len(budgets) + 1, "")
    return [
        BudgetRow(budget, s.budget_realised, s.loss, s.perplexity, s.kv_bytes_per_token, speed, path)
        for budget, s, speed in zip(budgets, scores, speeds, strict=True)
    ]


@torch.no_grad()
def _decoding_speeds(model: Model, rows: Tensor, budgets: Sequence[float], tokens: int) -> tuple[list[float], str]:
    """Real text is fed in, since routing depends on it. Budgets take turns, so that noise hits all alike."""
    length = min(rows.shape[1] - 1, max(1, tokens // 8), 64)
    speeds: list[list[float]] = [[] for _ in budgets]
    for turn in range(max(1, tokens // length)):
        row = rows[turn % len(rows)].to(model.device)[None]
        for budget, own in zip(budgets, speeds, strict=True):
            cache = model.new_cache()
            model(row[:, :1], budget=budget, cache=cache, logits="last")  # compiling and recording are not timed
            began = time.perf_counter()
            for position in range(1, length + 1):
                output = model(row[:, position : position + 1], budget=budget, cache=cache, logits="last")
            output.logits.cpu()  # waits for a GPU
            own.append(length / (time.perf_counter() - began))
    return [statistics.median(own) for own in speeds], output.path

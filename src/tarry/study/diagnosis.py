"""`tarry.diagnose`: two assumptions behind routing by surprise, put to a model and a text."""

from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.sources import Paths
from tarry.errors import TarryError
from tarry.evaluation.rows import batches, text_rows
from tarry.model.core.cache import Site
from tarry.model.core.losses import for_each_token
from tarry.model.core.tokens import Layout
from tarry.model.core.trace import Signal
from tarry.progress import progress_bar
from tarry.study.readings import Grids, grids

TOKENS_AT_ONCE = 512  # every layer's update is held for them
FEWEST_TOKENS = 8
STEPS = ("mix_update", "feed_forward_update")
SIGNALS = ("expected_change", "unexpected_change", "gate", "score")


class Scatter:
    """The covariance of vectors that come a few at a time."""

    def __init__(self) -> None:
        self.count, self._sum, self._products = 0, torch.zeros(()), torch.zeros(())

    def add(self, vectors: Tensor) -> None:
        own = vectors.double()
        self.count, self._sum, self._products = (
            self.count + len(own),
            self._sum + own.sum(0),
            self._products + own.T @ own,
        )

    def isotropy(self) -> dict[str, float | None]:
        """`used_share` is the participation ratio, (Σλ)² / Σλ², over the width. A finite sample keeps it below 1."""
        covariance = self._products - torch.outer(self._sum, self._sum) / self.count
        variances, width = torch.linalg.eigvalsh(covariance).clamp(min=0), len(covariance)
        varies = variances.sum() > 1e-12 * self._products.trace()
        return {
            "used_share": float(variances.sum() ** 2 / variances.square().sum() / width) if varies else None,
            "if_isotropic": 1 / (1 + (width + 1) / (self.count - 1)),
            "top_direction": float(variances[-1] / variances.sum()) if varies else None,
        }


def rank_correlation(x: Tensor, y: Tensor) -> float | None:
    """Spearman's, with ties at their mean rank. None if either is constant."""
    ranks = []
    for values in (x, y):
        _, index, counts = values.unique(return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return None
        ranks.append((counts.cumsum(0) - counts / 2).double()[index])
    return float(torch.corrcoef(torch.stack(ranks))[0, 1])


@torch.no_grad()
def diagnose(
    model: Model,
    data: Paths,
    *,
    budget: float | None = None,
    context: int | None = None,
    max_tokens: int = 16_384,
    text_field: str = "text",
    progress: bool = False,
) -> dict[str, Any]:
    """`isotropy` of each block's update and of any predictor's residual, and how surprise is `tracking` the loss.

    A window's first token is left out: it is the attention sink.
    """
    scatters = defaultdict[tuple[Site, str], Scatter](Scatter)
    triples, tokens = defaultdict[tuple[Site, str], list[Tensor]](list), 0
    with progress_bar("diagnosing", None, show=progress) as advance:
        for batch in batches(text_rows(model, data, context, max_tokens, text_field), TOKENS_AT_ONCE):
            readings, losses = _read(model, batch, budget)
            later = (torch.arange(len(losses)) % (batch.shape[1] - 1)) > 0
            for name in ("update", "residual", *SIGNALS):
                for site, grid in readings.get(name, {}).items():
                    present, values, title = later & grid[:, 0].isfinite(), grid[:, 0], name
                    if name not in SIGNALS:
                        scatters[site, name].add(grid[present])
                        values, title = grid.square().mean(-1), f"{name}_size"
                    triples[site, title].append(torch.stack([values, losses, losses.roll(1)])[:, present])
            advance(tokens := tokens + int(later.sum()), "tokens")
    if tokens < FEWEST_TOKENS:
        raise TarryError(f"only {tokens} tokens can be used; give more text, or more context")

    tracking = []
    for (site, name), parts in sorted(triples.items()):
        values, next_loss, own_loss = torch.cat(parts, 1)
        if len(values) >= FEWEST_TOKENS:
            both = {"next_loss": rank_correlation(values, next_loss), "own_loss": rank_correlation(values, own_loss)}
            tracking.append(site.place() | {"signal": name, "tokens": len(values)} | both)
    isotropy = [
        site.place() | {"of": name, "tokens": own.count} | own.isotropy()
        for (site, name), own in sorted(scatters.items())
        if own.count >= FEWEST_TOKENS
    ]
    return {"method": model.config.method, "tokens": tokens, "isotropy": isotropy, "tracking": tracking}


def _read(model: Model, batch: Tensor, budget: float | None) -> tuple[Grids, Tensor]:
    """Causal readings and losses. A surprise that decoding does not compute is from a pass as in training."""
    shown: list[Signal] = []

    def watch(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        shown.extend(Signal(site, name, layout.origin, values[name]) for name in (*STEPS, "residual") if name in values)
        return {}

    output = model(batch[:, :-1], budget=budget, logits="none", routing="causal", tap=watch)
    readings, targets = grids([*output.trace.signals, *shown], output.trace), batch[:, 1:].flatten().to(model.device)
    if "score" in readings and "residual" not in readings:
        shown.clear()
        trace = model(batch[:, :-1], logits="none", routing="teacher", tap=watch).trace
        readings = grids([*trace.signals, *(own for own in shown if own.name == "residual")], trace) | readings
    mixed, fed = (readings[name] for name in STEPS)
    readings["update"] = {site: own + fed[site] for site, own in mixed.items() if site in fed}
    hidden = output.hidden.flatten(0, 1)
    losses = for_each_token(model.head, hidden, lambda x, at: F.cross_entropy(x, targets[at], reduction="none"))
    return readings, losses.cpu()

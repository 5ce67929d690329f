"""`tarry.diagnose` tests the two assumptions behind routing by surprise, on any model and text.

1. A block's updates are isotropic, so that a squared distance can stand for a KL divergence.
2. A surprising token is one with a high loss.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tarry.checkpoint.model import AnyModel, Model, as_decoder
from tarry.data.sources import Paths
from tarry.devices import with_autograd
from tarry.errors import TarryError
from tarry.evaluation.windows import as_plain_text, batches, text_rows
from tarry.model.core.cache import Site
from tarry.model.core.losses import token_cross_entropies
from tarry.model.core.tokens import Layout
from tarry.model.core.trace import Signal
from tarry.progress import progress_bar
from tarry.study.per_token import TokenSignals, signals_per_token

TOKENS_PER_BATCH = 512  # few, because every layer's update is kept for the whole batch
MIN_TOKENS = 8
VECTOR_SIGNALS = ("update", "residual")  # a block's update, and the part of it that a predictor missed
SCALAR_SIGNALS = ("expected_change", "unexpected_change", "gate", "score")


class RunningCovariance:
    """Accumulates the covariance of vectors that arrive in batches."""

    def __init__(self) -> None:
        self.count, self._sum, self._outer_products = 0, torch.zeros(()), torch.zeros(())

    def add(self, vectors: Tensor) -> None:
        vectors = vectors.double()
        self.count += len(vectors)
        self._sum = self._sum + vectors.sum(0)
        self._outer_products = self._outer_products + vectors.T @ vectors

    def isotropy(self) -> dict[str, float | None]:
        """Returns three measures of how evenly the variance is spread over the eigenvalues λ.

        `used_share` is the participation ratio, (Σλ)² / Σλ², divided by the width. A finite sample keeps it below 1,
        and `if_isotropic` is its value for an isotropic sample of this size. `top_direction` is max λ / Σλ.
        """
        scatter = self._outer_products - torch.outer(self._sum, self._sum) / self.count
        variances, width = torch.linalg.eigvalsh(scatter).clamp(min=0), len(scatter)
        varies = variances.sum() > 1e-12 * self._outer_products.trace()
        return {
            "used_share": float(variances.sum() ** 2 / variances.square().sum() / width) if varies else None,
            "if_isotropic": 1 / (1 + (width + 1) / (self.count - 1)),
            "top_direction": float(variances[-1] / variances.sum()) if varies else None,
        }


def rank_correlation(x: Tensor, y: Tensor) -> float | None:
    """Returns Spearman's correlation, with ties at their mean rank, or None if either input is constant."""
    ranks = []
    for values in (x, y):
        _, index, counts = values.unique(return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return None
        ranks.append((counts.cumsum(0) - counts / 2).double()[index])
    return float(torch.corrcoef(torch.stack(ranks))[0, 1])


@with_autograd
@torch.no_grad()
def diagnose(
    model: AnyModel,
    data: Paths,
    *,
    budget: float | None = None,
    context: int | None = None,
    max_tokens: int = 16_384,
    text_field: str | Sequence[str] = "text",
    progress: bool = False,
    encoding: str | None = None,
) -> dict[str, Any]:
    """Measures whether the blocks' updates are isotropic, and whether surprise correlates with the loss.

    `isotropy` has a row for each block's update and each predictor's residual. `tracking` has each signal's rank
    correlation with the loss on the next token (`next_loss`) and on the token itself (`own_loss`).
    Each window's first token is left out, because it is the attention sink.
    """
    model = as_decoder(model, "diagnose")
    covariances = defaultdict[tuple[Site, str], RunningCovariance](RunningCovariance)
    observations = defaultdict[tuple[Site, str], list[Tensor]](list)  # each is [(signal, next loss, own loss), tokens]
    tokens = 0
    rows = as_plain_text(text_rows(model, data, context, max_tokens, text_field=text_field, encoding=encoding))
    with progress_bar("diagnosing", None, show=progress) as advance:
        for batch in batches(rows, TOKENS_PER_BATCH):
            signals, losses = _signals_and_losses(model, batch, budget)
            is_not_first = (torch.arange(len(losses)) % (batch.shape[1] - 1)) > 0
            for name in (*VECTOR_SIGNALS, *SCALAR_SIGNALS):
                for site, values in signals.get(name, {}).items():
                    usable = is_not_first & values[:, 0].isfinite()
                    if name in VECTOR_SIGNALS:
                        covariances[site, name].add(values[usable])
                        scalar_name, scalars = f"{name}_size", values.square().mean(-1)
                    else:
                        scalar_name, scalars = name, values[:, 0]
                    observations[site, scalar_name].append(torch.stack([scalars, losses, losses.roll(1)])[:, usable])
            tokens += int(is_not_first.sum())
            advance(tokens, "tokens")
    if tokens < MIN_TOKENS:
        raise TarryError(f"only {tokens} tokens can be used; give more text, or a longer context")

    tracking = []
    for (site, name), parts in sorted(observations.items()):
        scalars, next_token_loss, current_token_loss = torch.cat(parts, 1)
        if len(scalars) >= MIN_TOKENS:
            correlations = {
                "next_loss": rank_correlation(scalars, next_token_loss),
                "own_loss": rank_correlation(scalars, current_token_loss),
            }
            tracking.append(site.place() | {"signal": name, "tokens": len(scalars)} | correlations)
    isotropy = [
        site.place() | {"of": name, "tokens": covariance.count} | covariance.isotropy()
        for (site, name), covariance in sorted(covariances.items())
        if covariance.count >= MIN_TOKENS
    ]
    return {"method": model.config.method, "tokens": tokens, "isotropy": isotropy, "tracking": tracking}


def _signals_and_losses(model: Model, batch: Tensor, budget: float | None) -> tuple[TokenSignals, Tensor]:
    """Returns each token's signals and next-token loss, under causal routing."""
    captured: list[Signal] = []

    def capture(site: Site, layout: Layout, values: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in ("mix_update", "feed_forward_update", "residual"):
            if name in values:
                captured.append(Signal(site, name, layout.origin, values[name]))
        return {}

    output = model(batch[:, :-1], budget=budget, logits="none", routing="causal", tap=capture)
    signals = signals_per_token([*output.trace.signals, *captured], output.trace)
    if "score" in signals and "residual" not in signals:
        # A method such as STT computes its surprise only under top-k routing, so that takes a second pass.
        captured.clear()
        trace = model(batch[:, :-1], logits="none", routing="teacher", tap=capture).trace
        residuals = [signal for signal in captured if signal.name == "residual"]
        signals = signals_per_token([*trace.signals, *residuals], trace) | signals
    mixer_updates, ffn_updates = signals["mix_update"], signals["feed_forward_update"]
    signals["update"] = {site: mixer_updates[site] + ffn_updates[site] for site in mixer_updates if site in ffn_updates}

    targets = batch[:, 1:].flatten().to(model.device)

    head, hidden = model.head_at(budget), output.hidden.flatten(0, 1)
    return signals, token_cross_entropies(head, hidden, targets, model.head.out_features).cpu()

"""Measures calibration and disagreement over Monte-Carlo samples, in memory that does not grow with the text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.data.rows import Batch
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.evaluation.results import perplexity
from tarry.evaluation.windows import TOKENS_PER_BATCH, batches
from tarry.model.core.context import Hook
from tarry.model.core.losses import chunks
from tarry.progress import progress_bar

ECE_BINS = 15
CVAR_TAIL = 0.05  # CVaR-NLL is the mean loss of this worst share of the tokens
LOSS_BINS_PER_NAT, MAX_LOSS = 1024, 128  # they define the histogram of losses from which CVaR-NLL is computed
MAX_HIDDEN_STATES = 16 * TOKENS_PER_BATCH  # the number kept for one batch, over all samples


@dataclass(frozen=True)
class MonteCarlo:
    """Runs a model `samples` times on the same input, with independent noise."""

    model: Model
    samples: int
    seed: int = 0
    budget: float | None = None
    hold: bool = False

    def token_metrics(self, rows: Iterable[Tensor], tap: Hook | None = None) -> Iterator[dict[str, Tensor]]:
        """Yields the metrics of every predicted token, one chunk of tokens at a time."""
        head = self.model.head_at(self.budget)
        options = {"logits": "none", "routing": "causal", "budget": self.budget, "hold": self.hold, "tap": tap}
        for batch in map(Batch.of, batches(rows, min(TOKENS_PER_BATCH, MAX_HIDDEN_STATES // self.samples))):
            targets = batch.targets.to(self.model.device)
            with torch.no_grad():
                hidden_states = [
                    batch.scored(self.model(batch.ids, batch.mask, seed=seed, **options).hidden)
                    for seed in sample_seeds(self.seed, self.samples)
                ]
                metrics = [
                    metrics_from_logits((head(hidden[chunk]) for hidden in hidden_states), targets[chunk])
                    for chunk in chunks(len(targets), 4 * self.model.head.out_features, targets.device)
                ]
            yield from metrics

    def mean_metrics(self, rows: Iterable[Tensor], tap: Hook | None = None, progress: bool = False) -> dict[str, float]:
        totals = UncertaintyTotals()
        with progress_bar(f"sampling {self.samples} passes", None, show=progress) as advance:
            for metrics in self.token_metrics(rows, tap):
                totals.add(metrics)
                advance(totals.tokens, "tokens")
        return {"samples": self.samples} | totals.result()


def metrics_from_logits(logits: Iterable[Tensor], targets: Tensor) -> dict[str, Tensor]:
    """Takes each sample's logits [tokens, vocabulary], and returns each metric as [tokens]."""
    ensemble = Ensemble.of(logits, targets)
    target_log_probs = ensemble.target_log_probabilities
    confidence, prediction = ensemble.probabilities.max(-1)
    metrics = {
        "cross_entropy": -target_log_probs.mean(0),
        "monte_carlo_nll": math.log(len(target_log_probs)) - target_log_probs.logsumexp(0),
        "accuracy": prediction == targets,
        "confidence": confidence,
        "entropy": ensemble.entropy,
        "mutual_information": ensemble.mutual_information,
        "conditional_variance": ensemble.conditional_variance,
        "target_variance": target_log_probs.exp().var(0, correction=0),
        "flip_rate": ensemble.flip_rate,
    }
    return {name: values.cpu().double() for name, values in metrics.items()}


class UncertaintyTotals:
    """Accumulates per-token metrics: their sums, and the histograms that ECE and CVaR-NLL need."""

    def __init__(self) -> None:
        self.tokens, self._sums = 0, defaultdict[str, float](float)
        self._overconfidence = torch.zeros(ECE_BINS, dtype=torch.float64)
        self._loss_counts, self._loss_sums = torch.zeros(2, LOSS_BINS_PER_NAT * MAX_LOSS, dtype=torch.float64)

    def add(self, metrics: dict[str, Tensor]) -> None:
        confidence, losses = metrics["confidence"], metrics["monte_carlo_nll"]
        self.tokens += len(losses)
        for name, values in metrics.items():
            self._sums[name] += float(values.sum())
        confidence_bins = ((confidence.nan_to_num() * ECE_BINS).ceil().long() - 1).clamp(0, ECE_BINS - 1)
        self._overconfidence.index_add_(0, confidence_bins, confidence - metrics["accuracy"])
        loss_bins = (losses.nan_to_num(math.inf) * LOSS_BINS_PER_NAT).clamp(0, len(self._loss_sums) - 1).long()
        self._loss_counts.index_add_(0, loss_bins, torch.ones_like(losses))
        self._loss_sums.index_add_(0, loss_bins, losses)

    def result(self) -> dict[str, float]:
        means = {name: total / self.tokens for name, total in self._sums.items()}
        return means | {
            "perplexity": perplexity(means["cross_entropy"]),
            "monte_carlo_perplexity": perplexity(means["monte_carlo_nll"]),
            "ece": float(self._overconfidence.abs().sum()) / self.tokens,
            "cvar_nll": self._mean_of_worst(CVAR_TAIL),
        }

    def _mean_of_worst(self, share: float) -> float:
        """Averages the largest losses. Only those in the bin where the tail ends are approximated, by its mean."""
        tail_size = math.ceil(share * self.tokens - 1e-9)
        counts, sums = self._loss_counts.flip(0), self._loss_sums.flip(0)
        in_higher_bins = counts.cumsum(0) - counts
        in_tail = (tail_size - in_higher_bins).clamp(min=0).minimum(counts)
        return float((in_tail * sums / counts.clamp(min=1)).sum()) / tail_size

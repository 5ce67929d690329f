"""Calibration and disagreement over several noisy passes, in memory that does not grow with the text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.evaluation.results import perplexity
from tarry.evaluation.rows import TOKENS_AT_ONCE, batches
from tarry.model.core.context import Hook
from tarry.model.core.losses import chunks
from tarry.progress import progress_bar

CONFIDENCE_BINS = 15
TAIL = 0.05
STEPS_PER_NAT, MOST_NATS = 1024, 128  # of the histogram from which the tail is read
STATES_AT_ONCE = 16 * TOKENS_AT_ONCE  # over all passes


@dataclass(frozen=True)
class Passes:
    """How a model is run several times."""

    model: Model
    samples: int
    seed: int = 0
    budget: float | None = None
    hold: bool = False

    def by_token(self, rows: Iterable[Tensor], tap: Hook | None = None) -> Iterator[dict[str, Tensor]]:
        """Every measure of every predicted token, a chunk at a time."""
        head, options = self.model.head, {"budget": self.budget, "hold": self.hold, "tap": tap}
        for batch in batches(rows, min(TOKENS_AT_ONCE, STATES_AT_ONCE // self.samples)):
            with torch.no_grad():
                states = [
                    self.model(batch[:, :-1], logits="none", routing="causal", seed=seed, **options).hidden.flatten(
                        0, 1
                    )
                    for seed in sample_seeds(self.seed, self.samples)
                ]
                targets = batch[:, 1:].flatten().to(self.model.device)
                measured = [
                    token_measures((head(hidden[at]) for hidden in states), targets[at])
                    for at in chunks(len(targets), 4 * head.out_features)
                ]
            yield from measured

    def measure(self, rows: Iterable[Tensor], tap: Hook | None = None, progress: bool = False) -> dict[str, float]:
        tally = UncertaintyTally()
        with progress_bar(f"sampling {self.samples} passes", None, show=progress) as advance:
            for measures in self.by_token(rows, tap):
                tally.add(measures)
                advance(tally.tokens, "tokens")
        return {"samples": self.samples} | tally.result()


def token_measures(passes: Iterable[Tensor], targets: Tensor) -> dict[str, Tensor]:
    ensemble = Ensemble.of(passes, targets)
    at_targets, (confidence, prediction) = ensemble.target_log_probabilities, ensemble.probabilities.max(-1)
    measures = {
        "cross_entropy": -at_targets.mean(0),
        "monte_carlo_nll": math.log(len(at_targets)) - at_targets.logsumexp(0),
        "accuracy": prediction == targets,
        "confidence": confidence,
        "entropy": ensemble.entropy,
        "mutual_information": ensemble.mutual_information,
        "conditional_variance": ensemble.conditional_variance,
        "target_variance": at_targets.exp().var(0, correction=0),
        "flip_rate": ensemble.flip_rate,
    }
    return {name: values.cpu().double() for name, values in measures.items()}


class UncertaintyTally:
    def __init__(self) -> None:
        self.tokens, self._sums = 0, defaultdict[str, float](float)
        self._overconfidence = torch.zeros(CONFIDENCE_BINS, dtype=torch.float64)
        self._counts, self._nats = torch.zeros(2, STEPS_PER_NAT * MOST_NATS, dtype=torch.float64)

    def add(self, measures: dict[str, Tensor]) -> None:
        confidence, nats = measures["confidence"], measures["monte_carlo_nll"]
        self.tokens += len(nats)
        for name, values in measures.items():
            self._sums[name] += float(values.sum())
        bins = ((confidence.nan_to_num() * CONFIDENCE_BINS).ceil().long() - 1).clamp(0, CONFIDENCE_BINS - 1)
        self._overconfidence.index_add_(0, bins, confidence - measures["accuracy"])
        steps = (nats.nan_to_num(math.inf) * STEPS_PER_NAT).clamp(0, len(self._nats) - 1).long()
        self._counts.index_add_(0, steps, torch.ones_like(nats))
        self._nats.index_add_(0, steps, nats)

    def result(self) -> dict[str, float]:
        means = {name: total / self.tokens for name, total in self._sums.items()}
        return means | {
            "perplexity": perplexity(means["cross_entropy"]),
            "monte_carlo_perplexity": perplexity(means["monte_carlo_nll"]),
            "ece": float(self._overconfidence.abs().sum()) / self.tokens,
            "cvar_nll": self.tail_mean(TAIL),
        }

    def tail_mean(self, share: float) -> float:
        """Of the largest losses. Only those in the step where the tail ends are taken at their step's mean."""
        wanted, counts, nats = math.ceil(share * self.tokens - 1e-9), self._counts.flip(0), self._nats.flip(0)
        taken = (wanted - (counts.cumsum(0) - counts)).clamp(min=0).minimum(counts)
        return float((taken * nats / counts.clamp(min=1)).sum()) / wanted

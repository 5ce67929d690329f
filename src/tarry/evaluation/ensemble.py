"""Combines the next-token predictions of several forward passes that have independent noise."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tarry import limits
from tarry.errors import TarryError


def check_samples(samples: int) -> None:
    if not 1 <= samples <= limits.SAMPLES:
        raise TarryError(f"samples cannot be {samples}; choose from 1 to {limits.SAMPLES}")


def sample_seeds(seed: int, samples: int) -> list[int]:
    """The first seed is `seed` itself, so a single sample equals an ordinary forward pass."""
    return [(seed + index * 0x9E3779B1) % 2**32 for index in range(samples)]


class Ensemble(NamedTuple):
    """Each field has the shape [tokens] unless noted. Entropies are in nats."""

    probabilities: Tensor  # [tokens, vocabulary]: the mean over the passes
    entropy: Tensor  # of that mean
    mutual_information: Tensor  # the part of the entropy that comes from the passes' disagreement
    conditional_variance: Tensor  # of each probability over the passes, summed over the vocabulary
    flip_rate: Tensor  # the share of passes whose argmax differs from the mean's
    target_log_probabilities: Tensor  # [passes, tokens], if there are targets

    @staticmethod
    def of(passes: Iterable[Tensor], targets: Tensor | None = None) -> "Ensemble":
        """Takes each pass's logits [tokens, vocabulary], and holds only one of them in memory at a time.

        It uses Welford's running mean and variance, so identical passes give a disagreement of exactly zero.
        """
        mean = mean_entropy = squared_deviations = torch.zeros(())
        predictions, target_log_probs = [], []
        for count, logits in enumerate(passes, start=1):
            probabilities = logits.float().softmax(-1)
            delta = probabilities - mean
            mean = mean + delta / count
            squared_deviations = squared_deviations + (delta * (probabilities - mean)).sum(-1)
            mean_entropy = mean_entropy + (_entropy(probabilities) - mean_entropy) / count
            predictions.append(probabilities.argmax(-1))
            if targets is not None:
                target_log_probs.append(logits.float().log_softmax(-1).gather(1, targets[:, None]).squeeze(1))
        entropy, flips = _entropy(mean), torch.stack(predictions) != mean.argmax(-1)
        return Ensemble(
            probabilities=mean,
            entropy=entropy,
            mutual_information=(entropy - mean_entropy).clamp(min=0),
            conditional_variance=squared_deviations / len(predictions),
            flip_rate=flips.float().mean(0),
            target_log_probabilities=torch.stack(target_log_probs) if target_log_probs else torch.zeros(0),
        )


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-30).log()).sum(-1)

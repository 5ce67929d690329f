"""What several passes with independent noise say together about the next token."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tarry.errors import TarryError

MOST_SAMPLES = 1024


def check_samples(samples: int) -> None:
    if not 1 <= samples <= MOST_SAMPLES:
        raise TarryError(f"samples cannot be {samples}; choose from 1 to {MOST_SAMPLES}")


def sample_seeds(seed: int, samples: int) -> list[int]:
    """The first is the seed itself, so one sample is the ordinary pass."""
    return [(seed + nth * 0x9E3779B1) % 2**32 for nth in range(samples)]


class Ensemble(NamedTuple):
    """Each is [tokens] unless noted, and entropies are in nats."""

    probabilities: Tensor  # [tokens, vocabulary]: the mean over the passes
    entropy: Tensor  # of that mean
    mutual_information: Tensor  # the part of it that comes from the passes' disagreement
    conditional_variance: Tensor  # of each probability over the passes, summed over the vocabulary
    flip_rate: Tensor  # the share of passes whose likeliest token is not the mean's
    target_log_probabilities: Tensor  # [passes, tokens], if there are targets

    @staticmethod
    def of(passes: Iterable[Tensor], targets: Tensor | None = None) -> "Ensemble":
        """From each pass's logits [tokens, vocabulary], of which one is held at a time.

        The means are running ones, so passes that agree give exact zeros.
        """
        mean = own_entropy = squares = torch.zeros(())
        likeliest, at_targets = [], []
        for count, logits in enumerate(passes, start=1):
            probabilities = logits.float().softmax(-1)
            change = probabilities - mean
            mean = mean + change / count
            squares = squares + (change * (probabilities - mean)).sum(-1)
            own_entropy = own_entropy + (_entropy(probabilities) - own_entropy) / count
            likeliest.append(probabilities.argmax(-1))
            if targets is not None:
                at_targets.append(logits.float().log_softmax(-1).gather(1, targets[:, None]).squeeze(1))
        entropy, flips = _entropy(mean), torch.stack(likeliest) != mean.argmax(-1)
        return Ensemble(
            probabilities=mean,
            entropy=entropy,
            mutual_information=(entropy - own_entropy).clamp(min=0),
            conditional_variance=squares / len(likeliest),
            flip_rate=flips.float().mean(0),
            target_log_probabilities=torch.stack(at_targets) if at_targets else torch.zeros(0),
        )


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp(min=1e-30).log()).sum(-1)

"""Draws a sequence's tokens from logits."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.engine.options import BANNED, Sampling
from tarry.errors import TarryError
from tarry.evaluation.ensemble import Ensemble

Vector = NDArray[np.float32]  # [vocabulary]

BLOCK = 512
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-20, 1e20  # Beyond these, float32 would overflow, and the draws are the same.


class NotFiniteError(TarryError):
    """The fault is the model's, and not the request's."""


class Penalties:
    """Applies the bias and the penalties. As in transformers and at OpenAI, only repetition counts the prompt."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, self._counts = sampling, Counter[int]()
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._bias = np.array([-np.inf if x == BANNED else x for x in sampling.logit_bias.values()], np.float32)
        self._counts_tokens = bool(sampling.frequency_penalty or sampling.presence_penalty)

    def add(self, token: int) -> None:
        self._counts[token] += 1
        if self._seen is not None and self._counts[token] == 1:
            self._seen = np.union1d(self._seen, [token])

    def __call__(self, logits: Vector) -> Vector:
        if self._seen is None and not self._counts_tokens and not len(self._biased):
            return logits
        logits, sampling = logits.copy(), self._sampling
        if self._seen is not None:
            seen, penalty = logits[self._seen], sampling.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts_tokens and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        logits[self._biased] += self._bias
        return logits


class Logprob(NamedTuple):
    """From the model's own distribution, before any penalty, temperature or grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the most likely tokens, in descending order

    @staticmethod
    def of(logits: Vector, token: int, top: int) -> "Logprob":
        peak = logits.max()
        total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        top = min(top, len(logits))
        best = [int(logits.argmax())] if top == 1 else np.argpartition(logits, -top)[-top:].tolist() if top else []
        pairs = sorted(((each, float(logits[each]) - total) for each in best), key=lambda pair: (-pair[1], pair[0]))
        return Logprob(token, float(logits[token]) - total, pairs)


class Uncertainty(NamedTuple):
    """Describes the distribution that a token was drawn from, before any temperature."""

    probability: float  # of the token that was drawn
    entropy: float
    mutual_information: float
    conditional_variance: float  # the variance of each probability over the samples, summed over the vocabulary
    flip_rate: float  # the share of the samples whose most likely token is not that of their mean


Draw = Callable[[Vector], int]


class Sampler:
    """One sequence's random numbers and penalties, and what it reports of each token."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: list[int], vocab_size: int) -> None:
        self._sampling, self._vocab_size = sampling, vocab_size
        self._generator, self._penalties = np.random.default_rng(seed), Penalties(sampling, prompt)
        self.logprobs: list[Logprob] = []
        self.uncertainty: list[Uncertainty] = []

    def next_token(self, logits: NDArray[np.float32], choose: Callable[[Vector, Draw], int]) -> int:
        """Takes logits [samples, vocabulary]. `choose` gets them with the penalties, and a function that draws."""
        sampling, row = self._sampling, logits[0]
        ensemble = sampling.samples and Ensemble.of(torch.from_numpy(logits[:, : self._vocab_size]).split(1))
        if ensemble and len(logits) > 1:
            row = ensemble.probabilities[0].log().numpy()
        token = choose(self._penalties(row[: self._vocab_size]), self._draw)
        self._penalties.add(token)
        if sampling.logprobs is not None:
            self.logprobs.append(Logprob.of(row, token, sampling.logprobs))
        if ensemble:
            measures = ensemble.entropy, ensemble.mutual_information, ensemble.conditional_variance, ensemble.flip_rate
            self.uncertainty.append(Uncertainty(float(ensemble.probabilities[0, token]), *map(float, measures)))
        return token

    def _draw(self, logits: Vector) -> int:
        return sample(logits, self._sampling, self._generator)


def sample(logits: Vector, sampling: Sampling, generator: np.random.Generator) -> int:
    """Draws from logits [vocabulary], after applying the temperature, then top-k, top-p and min-p."""
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise TarryError("logit_bias bans every token that may come next; ban fewer")
    if not np.isfinite(logits[best]):
        raise NotFiniteError("the model's logits are not finite; its weights are damaged or its training diverged")
    if sampling.temperature == 0:
        return best
    ids = None
    if sampling.top_k is not None and sampling.top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
    weights = (logits if ids is None else logits[ids]) - logits[best]
    temperature = min(max(sampling.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    np.exp(np.divide(weights, temperature, out=weights), out=weights)
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        cumulative = descending.cumsum(dtype=np.float64)
        weights[weights < descending[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]] = 0
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    drawn = _draw(weights, generator.random())
    return drawn if ids is None else int(ids[drawn])


def _draw(weights: Vector, uniform: float) -> int:
    """Samples by the inverse CDF. A cumulative sum of all weights is slow, so it finds the block of weights first."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    block = int(blocks.searchsorted(uniform * blocks[-1], side="right"))
    before = blocks[block - 1] if block else 0
    within = weights[block * BLOCK :][:BLOCK].cumsum(dtype=np.float64)
    uniform = min((uniform * blocks[-1] - before) / (blocks[block] - before), 1 - 1e-12)
    return block * BLOCK + int(within.searchsorted(uniform * within[-1], side="right"))

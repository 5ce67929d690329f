"""Draws a sequence's tokens from logits.

It is the Gumbel-max trick, with noise that depends on the seed and the position alone. So two models with similar
logits mostly draw the same token, which a draft model needs. Noise for every token would be slow, so the vocabulary is
laid out as a grid: it draws a column by its total weight, and then a row. The likely tokens seldom share a column.
"""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.engine.options import BANNED, Sampling
from tarry.errors import TarryError
from tarry.evaluation.ensemble import Ensemble

Vector = NDArray[np.float32]  # [vocabulary]
Noise = NDArray[np.float64]  # exponentially distributed, for each column of the grid and then each row

COLUMNS = 512
GUESSED_NATS = 6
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

    def after(self, tokens: Sequence[int]) -> "Penalties":
        if not tokens or (self._seen is None and not self._counts_tokens):
            return self
        later = copy.copy(self)
        later._counts = self._counts.copy()
        for token in tokens:
            later.add(token)
        return later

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
        self._seed, self._penalties = seed, Penalties(sampling, prompt)
        self._position = self._attempts = 0  # A guide may refuse a token and draw again, which takes fresh noise.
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
        self._position, self._attempts = self._position + 1, 0
        if sampling.logprobs is not None:
            self.logprobs.append(Logprob.of(row, token, sampling.logprobs))
        if ensemble:
            measures = ensemble.entropy, ensemble.mutual_information, ensemble.conditional_variance, ensemble.flip_rate
            self.uncertainty.append(Uncertainty(float(ensemble.probabilities[0, token]), *map(float, measures)))
        return token

    def guess(self, logits: Vector, draft: list[int], mask: Callable[[Vector], Vector]) -> tuple[int, float]:
        """The token that it would draw after a draft, if these were the logits, and a confidence from 0 to 1."""
        if (missing := self._vocab_size - len(logits)) > 0:
            logits = np.pad(logits, (0, missing), constant_values=-np.inf)
        logits = mask(self._penalties.after(draft)(logits[: self._vocab_size]))
        noise = self._noise(self._position + len(draft), 0)
        # A guess need not be exact, so it leaves out the unlikely tokens, which would take most of its time.
        best, sampling = _best(logits), self._sampling
        ids = np.flatnonzero(logits >= logits[best] - GUESSED_NATS * min(max(1, sampling.temperature), MAX_TEMPERATURE))
        token = best
        if noise is not None:
            kept, weights = _weights(logits[ids], logits[best], sampling)
            rows, columns = np.divmod(ids[kept], COLUMNS)
            column = (np.bincount(columns, weights, COLUMNS) / noise[:COLUMNS]).argmax()
            token = int(ids[kept][(weights * (columns == column) / noise[COLUMNS + rows]).argmax()])
        return token, _confidence(logits, ids, token, sampling.temperature, noise)

    def _draw(self, logits: Vector) -> int:
        self._attempts += 1
        return sample(logits, self._sampling, self._noise(self._position, self._attempts - 1))

    def _noise(self, position: int, attempt: int) -> Noise | None:
        if self._sampling.temperature == 0:
            return None
        generator = np.random.default_rng([*self._seed, position, attempt])
        return generator.standard_exponential(COLUMNS + -(-self._vocab_size // COLUMNS))


def sample(logits: Vector, sampling: Sampling, noise: Noise | None) -> int:
    """Draws from logits [vocabulary], after applying the temperature, then top-k, top-p and min-p."""
    best = _best(logits)
    if noise is None:
        return best
    grid = _grid(len(logits), *_weights(logits, logits[best], sampling))
    column = int((grid.sum(0) / noise[:COLUMNS]).argmax())
    return int((grid[:, column] / noise[COLUMNS:]).argmax()) * COLUMNS + column


def _best(logits: Vector) -> int:
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise TarryError("logit_bias bans every token that may come next; ban fewer")
    if not np.isfinite(logits[best]):
        raise NotFiniteError("the model's logits are not finite; its weights are damaged or its training diverged")
    return best


def _weights(logits: Vector, highest: float, sampling: Sampling) -> tuple[Any, Vector]:
    """An index of the top k, and their weights, of which the highest is 1."""
    ids: Any = slice(len(logits))
    if sampling.top_k is not None and sampling.top_k < len(logits):
        ids = np.argpartition(logits, -sampling.top_k)[-sampling.top_k :]
    weights = logits[ids] - highest
    temperature = min(max(sampling.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    np.exp(np.divide(weights, temperature, out=weights), out=weights)
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        cumulative = descending.cumsum(dtype=np.float64)
        weights[weights < descending[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]] = 0
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    return ids, weights


def _grid(size: int, ids: Any, weights: Vector) -> NDArray[np.float32]:
    """The vocabulary as [rows, COLUMNS]."""
    if len(weights) == size and size % COLUMNS == 0:
        return weights.reshape(-1, COLUMNS)
    padded = np.zeros(size + -size % COLUMNS, np.float32)
    padded[ids] = weights
    return padded.reshape(-1, COLUMNS)


def _confidence(logits: Vector, ids: NDArray[np.int64], token: int, temperature: float, noise: Noise | None) -> float:
    """The token's share of a softmax over these noisy logits. Another model likely draws a token that won by far."""
    leads = logits[ids].astype(np.float64) - logits[token]
    if noise is not None:
        leads -= min(temperature, MAX_TEMPERATURE) * np.log(noise[ids % COLUMNS] / noise[token % COLUMNS])
    return float(1 / np.exp(np.minimum(leads, 50)).sum())

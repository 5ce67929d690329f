"""Decoding several times at once with independent noise, to tell how sure the model is of each token."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.generation.sampling import Sampling
from tarry.model.core.trace import Cost
from tarry.model.decoding import DecodingBatch, Logits


class Uncertainty(NamedTuple):
    """Of the prediction that a token was drawn from, before any temperature."""

    probability: float  # of that token
    entropy: float
    mutual_information: float
    conditional_variance: float
    flip_rate: float


class Decodings:
    """Noise lives on in keys and values, so each pass has its own cache. All are fed the same tokens."""

    def __init__(self, model: Model, budget: float | None, sampling: Sampling) -> None:
        seeds = sample_seeds(sampling.seed, sampling.samples or 1)
        self._decodings = [DecodingBatch(model, budget, sampling.hold, seed) for seed in seeds]
        self._measures, self._vocab_size = sampling.samples is not None, model.require_tokenizer().vocab_size
        self._ensemble: Ensemble | None = None

    def feed(self, ids: Tensor, mask: Tensor) -> Logits:
        return self._together([decoding.feed(ids, mask) for decoding in self._decodings])

    def step(self, ids: list[int]) -> Logits:
        return self._together([decoding.step(ids) for decoding in self._decodings])

    def uncertainty(self, index: int, token: int) -> Uncertainty | None:
        """For one row of the latest logits."""
        if (own := self._ensemble) is None:
            return None
        return Uncertainty(
            float(own.probabilities[index, token]), *(float(getattr(own, x)[index]) for x in Uncertainty._fields[1:])
        )

    def keep_rows(self, rows: list[int]) -> None:
        for decoding in self._decodings:
            decoding.keep_rows(rows)

    def close(self) -> None:
        for decoding in self._decodings:
            decoding.close()

    @property
    def uncounted_calls(self) -> int:
        return len(self._decodings[0].log)

    def take_cost(self) -> Cost:
        """Of the calls since this was last asked."""
        cost = sum((entry.cost for decoding in self._decodings for entry in decoding.log), Cost())
        for decoding in self._decodings:
            decoding.log.clear()
        return cost

    def _together(self, passes: list[Logits]) -> Logits:
        # Embeddings are often padded beyond the tokens that the tokenizer has.
        passes = [logits[:, : self._vocab_size] for logits in passes]
        if self._measures:
            self._ensemble = Ensemble.of(map(torch.from_numpy, passes))
        if self._ensemble is None or len(passes) == 1:
            return passes[0]
        return np.asarray(self._ensemble.probabilities.log())  # probabilities are averaged, not logits

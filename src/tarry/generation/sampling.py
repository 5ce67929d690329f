"""The options of generation, and drawing one token from logits."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from tarry.errors import TarryError
from tarry.evaluation.ensemble import MAX_SAMPLES
from tarry.settings import Settings

BLOCK = 512
MIN_TEMPERATURE = 1e-20  # A lower one would overflow float32, and would choose the same token.


class Sampling(Settings):
    max_new_tokens: NonNegativeInt = 128
    temperature: NonNegativeFloat = 0.8
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: NonNegativeInt = 0
    stop: tuple[str, ...] = ()
    hold: bool = False
    chat: bool = False
    system: str | None = None
    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty string would stop at once; leave it out")
        return stop

    @model_validator(mode="after")
    def _system_is_for_chat(self) -> Self:
        if not self.chat:
            self.require_defaults("system", because="without chat")
        return self


def sample(logits: NDArray[np.float32], sampling: Sampling, generator: np.random.Generator) -> int:
    """Draws from logits [vocabulary], after applying the temperature, then top-k, then top-p."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise TarryError("the model's logits are not finite; its weights are damaged or its training diverged")
    if sampling.temperature == 0:
        return best
    ids = None
    if sampling.top_k is not None and sampling.top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
    weights = (logits if ids is None else logits[ids]) - logits[best]
    np.exp(np.divide(weights, max(sampling.temperature, MIN_TEMPERATURE), out=weights), out=weights)
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        cumulative = descending.cumsum(dtype=np.float64)
        weights[weights < descending[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]] = 0
    drawn = _draw(weights, generator.random())
    return drawn if ids is None else int(ids[drawn])


def _draw(weights: NDArray[np.float32], uniform: float) -> int:
    """Samples by the inverse CDF. A cumulative sum of all weights is slow, so it finds the block of weights first."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    block = int(blocks.searchsorted(uniform * blocks[-1], side="right"))
    before = blocks[block - 1] if block else 0
    within = weights[block * BLOCK :][:BLOCK].cumsum(dtype=np.float64)
    uniform = min((uniform * blocks[-1] - before) / (blocks[block] - before), 1 - 1e-12)
    return block * BLOCK + int(within.searchsorted(uniform * within[-1], side="right"))

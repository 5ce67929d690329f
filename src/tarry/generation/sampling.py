"""Choosing the next token."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from tarry.errors import TarryError
from tarry.settings import Settings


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

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty string would stop at once; leave it out")
        return stop

    @model_validator(mode="after")
    def _system_is_for_chat(self) -> Self:
        if not self.chat:
            self.refuse_changed("system", because="without chat")
        return self


def sample(logits: NDArray[np.float32], sampling: Sampling, random: np.random.Generator) -> int:
    """From logits [vocabulary]: temperature, then top-k, then top-p."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise TarryError("the model's logits are not finite; its weights are damaged or its training diverged")
    if sampling.temperature == 0:
        return best
    ids = np.arange(len(logits))
    if sampling.top_k is not None and sampling.top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
    weights = np.exp((logits[ids] - logits[best]).astype(np.float64) / sampling.temperature)
    if sampling.top_p < 1:
        falling = np.sort(weights)[::-1]
        reached = falling.cumsum()
        weights[weights < falling[np.searchsorted(reached, sampling.top_p * reached[-1])]] = 0
    cumulative = weights.cumsum()
    return int(ids[np.searchsorted(cumulative, random.random() * cumulative[-1], side="right")])

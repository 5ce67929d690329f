"""Times prefill and decoding. Engines take short turns, so that a change in the machine's speed affects all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tarry.checkpoint.model import AnyModel
from tarry.model.core.cost import Call
from tarry.model.runner import Feed, Logits, RowOptions, Runner

STEPS_PER_TURN = 8


class Timeable(Protocol):
    """Each call returns only when its work is done."""

    def prefill(self, ids: Tensor) -> object:
        """Starts new sequences with ids [batch, time]."""

    def decode(self, ids: Tensor) -> object:
        """Continues them with ids [batch, time], one position at a time."""


class TimedModel:
    """A model at a budget, run as `generate` runs it. Its calls are kept, to be counted after the clock has stopped."""

    def __init__(self, model: AnyModel, budget: float | None = None) -> None:
        self.model, self.budget, self._runner = model, budget, Runner(model)
        self._rows = [RowOptions(budget)]
        self.caches: list[Any] = []  # one for each row
        self.prefills: list[Call] = []
        self.steps: list[Call] = []

    def prefill(self, ids: Tensor) -> Logits:
        self.caches = [self._runner.new_cache(1) for _ in ids]
        rows = self._rows if self.model.routes_prompts else [RowOptions(1)]
        feeds = [Feed(cache, rows, row) for cache, row in zip(self.caches, ids.tolist(), strict=True)]
        parts, call = self._runner.step(feeds, "last")
        self.prefills.append(call)
        return np.concatenate([part.logits for part in parts])[:, 0]

    def decode(self, ids: Tensor) -> Logits:
        for column in ids.T.tolist():
            feeds = [Feed(cache, self._rows, [token]) for cache, token in zip(self.caches, column, strict=True)]
            parts, call = self._runner.step(feeds, assume_unchanged=True)
            self.steps.append(call)
        return np.concatenate([part.logits for part in parts])[:, 0]


class Range(NamedTuple):
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Range":
        return Range(statistics.median(values), min(values), max(values))


@dataclass
class Seconds:
    """The seconds that each round took."""

    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)


def time_in_turns(
    engines: Sequence[Timeable], rounds: Tensor, context: int, between: Callable[[], object] = lambda: None
) -> list[Seconds]:
    """For each of rounds [round, batch, time], prefills `context` tokens and decodes the rest. Warm up first."""
    times = [Seconds() for _ in engines]

    def clock(work: Callable[[Tensor], object], ids: Tensor) -> float:
        between()
        began = time.perf_counter()
        work(ids)
        return time.perf_counter() - began

    order = list(zip(engines, times, strict=True))
    for ids in rounds:
        for engine, seconds in order:
            seconds.prefill.append(clock(engine.prefill, ids[:, :context]))
            seconds.decode.append(0)
        for start in range(context, ids.shape[1], STEPS_PER_TURN):
            order.append(order.pop(0))  # No engine always goes first.
            for engine, seconds in order:
                seconds.decode[-1] += clock(engine.decode, ids[:, start : start + STEPS_PER_TURN])
    return times


def warm_up(engine: Timeable, ids: Tensor, context: int) -> None:
    """Compiling, recording and the first touch of memory should not be timed."""
    engine.prefill(ids[:, :context])
    engine.decode(ids[:, context:])

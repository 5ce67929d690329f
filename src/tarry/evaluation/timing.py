"""Timing prefill and decoding fairly: on real text, with the contenders taking short turns."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.model.decoding import DecodingBatch, Entry, Logits

STEPS_PER_TURN = 8  # a machine's speed wanders within seconds, and this way it wanders for all alike


class Engine(Protocol):
    """Each call returns only when its work is done."""

    def prefill(self, ids: Tensor) -> object:
        """Start new sequences with ids [batch, time]."""

    def decode(self, ids: Tensor) -> object:
        """Continue them with ids [batch, time], one position at a time."""


class Contender:
    """A model at a budget, run as `generate` runs it. Its calls are kept, to be counted after the clock has stopped."""

    def __init__(self, model: Model, budget: float | None = None) -> None:
        self.model, self.budget, self.decoding = model, budget, DecodingBatch(model, budget)
        self.prefills: list[Entry] = []
        self.steps: list[Entry] = []

    def prefill(self, ids: Tensor) -> Logits:
        self.decoding = DecodingBatch(self.model, self.budget)
        logits = self.decoding.feed(ids)
        self.prefills += self.decoding.log
        self.decoding.log = self.steps
        return logits

    def decode(self, ids: Tensor) -> Logits:
        for column in ids.T.tolist():
            logits = self.decoding.step(column)
        return logits


class Range(NamedTuple):
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Sequence[float]) -> "Range":
        return Range(statistics.median(values), min(values), max(values))


@dataclass
class Seconds:
    """For each round."""

    prefill: list[float] = field(default_factory=list)
    decode: list[float] = field(default_factory=list)


def race(
    engines: Sequence[Engine], rounds: Tensor, context: int, between: Callable[[], object] = lambda: None
) -> list[Seconds]:
    """In each of rounds [round, batch, time], prefill `context` tokens and decode the rest. Warm the engines first."""
    times = [Seconds() for _ in engines]

    def clock(work: Callable[[Tensor], object], ids: Tensor) -> float:
        between()
        began = time.perf_counter()
        work(ids)
        return time.perf_counter() - began

    order = list(zip(engines, times, strict=True))
    for ids in rounds:
        for engine, own in order:
            own.prefill.append(clock(engine.prefill, ids[:, :context]))
            own.decode.append(0)
        for start in range(context, ids.shape[1], STEPS_PER_TURN):
            order.append(order.pop(0))  # nobody always goes first
            for engine, own in order:
                own.decode[-1] += clock(engine.decode, ids[:, start : start + STEPS_PER_TURN])
    return times


def warm_up(engine: Engine, ids: Tensor, context: int) -> None:
    """Compiling, recording and the first touch of memory are not what is to be timed."""
    engine.prefill(ids[:, :context])
    engine.decode(ids[:, context:])

"""A decoding loop's way into a model: checked once, and then as little Python as possible for each token."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.model.core.trace import Cost, Trace
from tarry.model.decoder import Decoder
from tarry.model.native.runner import Stepper

Logits = NDArray[np.float32]  # [rows, vocabulary], of each row's last token


class Entry(NamedTuple):
    """One call, without its results."""

    trace: Trace
    path: str
    fixed_cost: Cost

    @property
    def cost(self) -> Cost:
        return self.fixed_cost + Cost(**self.trace.totals())


class DecodingBatch:
    """Some sequences at one budget. Its native steps miss a module or tensor that is replaced after the first."""

    def __init__(self, model: Decoder, budget: float | None = None, hold: bool = False, seed: int = 0) -> None:
        self.model, self.budget, self.hold, self.seed = model, budget, hold, seed
        self.cache = model.new_cache()
        self.log: list[Entry] = []  # the caller may empty it
        self._stepper: Stepper | None = None
        self._step_cost = Cost()

    @torch.no_grad()
    def feed(self, ids: Tensor, mask: Tensor | None = None) -> Logits:
        self._stepper = None  # this call may move the cache's storage
        output = self.model(ids, mask, self.budget, self.cache, logits="last", hold=self.hold, seed=self.seed)
        self.log.append(Entry(output.trace, output.path, output.fixed_cost))
        return output.logits[:, 0].float().cpu().numpy()

    def step(self, ids: list[int]) -> Logits:
        """One more token for each row. They must be in the vocabulary."""
        if self._stepper is not None:
            logits, trace = self._stepper(ids)
            self.log.append(Entry(trace, "native", self._step_cost))
            return logits
        logits, model = self.feed(torch.tensor(ids)[:, None]), self.model
        if self.log[-1].path == "native" and model.depth.positions_per_token == 1 and _is_unwrapped(model):
            self._stepper = model.native.stepper(model.depth.policy(self.budget, self.hold), self.cache, self.seed)
            self._step_cost = self.log[-1].fixed_cost
        return logits

    def keep_rows(self, rows: list[int]) -> None:
        self.cache, self._stepper = self.cache.select_rows(rows), None

    def close(self) -> None:
        """Free the cache."""
        self.cache, self._stepper = self.model.new_cache(), None


def _is_unwrapped(model: Decoder) -> bool:
    """Whether nobody expects to see each call."""
    own_forward = getattr(model.forward, "__func__", None) is Decoder.forward
    return own_forward and not model._forward_hooks and not model._forward_pre_hooks

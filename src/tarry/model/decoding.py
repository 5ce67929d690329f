"""A batch of sequences that are being decoded. Rows can join and leave it, and each has its own budget and seed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.cache import Cache
from tarry.model.core.trace import Cost, Trace
from tarry.model.decoder import Decoder
from tarry.model.native.runner import NativeStep

Logits = NDArray[np.float32]  # [rows, vocabulary], for the token after each row's last


class RowOptions(NamedTuple):
    budget: float | None = None
    hold: bool = False
    seed: int = 0


class CallRecord(NamedTuple):
    """What one call cost. Summing a trace takes time, so it is left until `cost` is read."""

    trace: Trace
    path: str
    fixed_cost: Cost

    @property
    def cost(self) -> Cost:
        return self.fixed_cost + Cost(**self.trace.totals())


class DecodingBatch:
    """Use `cache.mark` and `cache.rewind` to take tokens back.

    After the first `decode` of a set of rows, native steps bypass `model.forward` and its checks. They do not notice a
    module or a tensor that is replaced in the meantime.
    """

    def __init__(self, model: Decoder, rows: Sequence[RowOptions] = ()) -> None:
        self.model = model
        self.cache = model.new_cache()
        self.rows: list[RowOptions] = []
        self.calls: list[CallRecord] = []  # The caller may empty this.
        self._native_step: NativeStep | None = None
        self._step_cost = Cost()
        self.add_rows(rows)

    def add_rows(self, rows: Sequence[RowOptions], cache: Cache | None = None) -> None:
        """Appends rows, which start empty or continue the rows of `cache`."""
        if cache is not None and cache.rows != len(rows):
            raise TarryError(f"the cache holds {cache.rows} rows but there are options for {len(rows)}; give one each")
        for budget, hold in {(row.budget, row.hold) for row in rows}:
            self.model.depth.policy(budget, hold)  # A bad budget is refused here, before it can fail the whole batch.
        self.cache.add_rows(len(rows) if cache is None else cache)
        self.rows, self._native_step = [*self.rows, *rows], None

    def remove_rows(self, rows: Sequence[int]) -> Cache:
        """Returns the cache of the removed rows."""
        removed = self.cache.remove_rows(rows)
        self.rows, self._native_step = [row for index, row in enumerate(self.rows) if index not in rows], None
        return removed

    def clear(self) -> None:
        """Removes every row, which frees the cache."""
        self.remove_rows(range(len(self.rows)))

    @torch.no_grad()
    def prefill(self, ids: Tensor, mask: Tensor | None = None) -> Logits:
        """Feeds ids [rows, time]. A row that is all padding stays as it is, and its logits mean nothing."""
        budgets, holds, seeds = zip(*self.rows, strict=True)
        output = self.model(ids, mask, budgets, self.cache, logits="last", hold=holds, seed=seeds)
        self.calls.append(CallRecord(output.trace, output.path, output.fixed_cost))
        return output.logits[:, 0].float().cpu().numpy()

    def decode(self, ids: list[int]) -> Logits:
        """Feeds one token to each row. The ids are not checked, so they must be in the vocabulary."""
        if self._native_step is not None:
            with self.cache.transaction(self.model.config, len(ids)):
                logits, trace = self._native_step(ids)
            self.calls.append(CallRecord(trace, "native", self._step_cost))
            return logits
        model, logits = self.model, self.prefill(torch.tensor(ids)[:, None])
        if self.calls[-1].path == "native" and model.depth.positions_per_token == 1 and _can_bypass_forward(model):
            budgets, holds, seeds = zip(*self.rows, strict=True)
            policy, seed = model.policy_for(len(ids), budgets, holds), model.seed_for(len(ids), seeds)
            self._step_cost = self.calls[-1].fixed_cost
            self._native_step = model.native.step_function(policy, self.cache, seed)
        return logits


def _can_bypass_forward(model: Decoder) -> bool:
    """A hook or a wrapper expects to see every call."""
    is_original = getattr(model.forward, "__func__", None) is Decoder.forward
    return is_original and not model._forward_hooks and not model._forward_pre_hooks

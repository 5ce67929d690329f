"""A batch of sequences that are being decoded. Rows can join and leave it, and each has its own budget and seed.

"Native" means Tarry's compiled CPU kernels, as opposed to eager PyTorch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.errors import TarryError
from tarry.kernels.instructions import CHUNK
from tarry.model.core.cache import Cache
from tarry.model.core.trace import Cost, Trace
from tarry.model.decoder import Decoder
from tarry.model.native.runner import NativeStep
from tarry.model.output import LogitsMode, costs_by_row
from tarry.model.plain.module import PlainModule

Logits = NDArray[np.float32]  # [tokens, vocabulary]


class RowOptions(NamedTuple):
    budget: float | None = None  # the share of the blocks' work to do; None is the model's default
    hold: bool = False  # whether thresholds adapt so that this row meets the budget, and not only text on average
    seed: int = 0  # of the model's own noise, as in random routing and variational neurons


class CallRecord(NamedTuple):
    """What one call cost. Summing a trace takes time, so it is left until `cost` is read."""

    trace: Trace
    path: str  # "native" or "pytorch"
    fixed_cost: Cost  # the part of the cost that routing does not change
    counts: list[int]  # the tokens of each row
    scored: list[int]  # how many of those the head ran for
    previews: Sequence[bool]

    @property
    def cost(self) -> Cost:
        return self.fixed_cost + Cost(**self.trace.totals())

    @property
    def row_costs(self) -> list[Cost]:
        return costs_by_row(self.trace, self.fixed_cost, self.counts, self.scored, self.previews)


class DecodingBatch:
    """Call `prefill` with the prompts, and then `decode` for each token. `cache.rewind` takes tokens back.

    After the first `decode` of a set of rows, native steps bypass `model.forward` and its checks. So call `recheck`
    whenever code that may change the model has run.
    """

    def __init__(self, model: Decoder | PlainModule, rows: Sequence[RowOptions] = ()) -> None:
        self.model = model
        self._cache: Any = model.new_cache()  # A plain module's can only add and remove rows.
        self.rows: list[RowOptions] = []
        self.calls: list[CallRecord] = []  # The caller may empty this.
        self._native_step: NativeStep | None = None
        self._token_cost, self._previews = Cost(), list[bool]()
        self.add_rows(rows)

    @property
    def cache(self) -> Cache:
        """Mark and rewind it freely, but add and remove rows through the batch, which keeps their options."""
        return self._cache

    def add_rows(self, rows: Sequence[RowOptions], cache: Cache | None = None) -> None:
        """Appends rows, which start empty or continue the rows of `cache`."""
        if cache is not None and cache.rows != len(rows):
            raise TarryError(f"the cache holds {cache.rows} rows but there are options for {len(rows)}; give one each")
        for budget, hold in {(row.budget, row.hold) for row in rows}:
            self.model.check_budget(budget, hold)  # A bad budget is refused here, before it can fail the whole batch.
        self.cache.add_rows(len(rows) if cache is None else cache)
        self.rows, self._native_step = [*self.rows, *rows], None

    def remove_rows(self, rows: Sequence[int]) -> Cache:
        """Returns the cache of the removed rows."""
        removed, kept = self.cache.remove_rows(rows), np.delete(np.arange(len(self.rows)), list(rows))
        self.rows, self._native_step = [self.rows[index] for index in kept], None
        return removed

    def clear(self) -> None:
        """Removes every row, which frees the cache."""
        self.remove_rows(range(len(self.rows)))

    def prefill(self, ids: Tensor, mask: Tensor | None = None) -> Logits:
        """Feeds ids [rows, time], and returns each row's last logits. A row that is all padding stays as it is."""
        return self._forward(ids, mask, "last", self.model.routes_prompts)

    def feed(self, rows: Sequence[Sequence[int]], logits: LogitsMode) -> Logits:
        """Feeds any number of tokens to each row, at its budget."""
        longest = max(map(len, rows))
        ids = torch.tensor([[*row, *[-1] * (longest - len(row))] for row in rows])
        return self._forward(ids, ids >= 0, logits, routes=True)

    def decode(self, ids: list[int], counts: list[int] | None = None) -> Logits:
        """Feeds one token to each row, or `counts` of them, and returns every token's logits.

        The ids are not checked, so they must be in the vocabulary.
        """
        each = counts or [1] * len(ids)
        if not len(each) == len(self.rows) == self.cache.rows or sum(each) != len(ids):
            raise TarryError(
                f"the batch has {len(self.rows)} rows and its cache {self.cache.rows}, but there are {len(ids)} ids; "
                "give one id for each row, and add and remove rows through the batch"
            )
        if self._native_step is not None and len(ids) <= CHUNK:
            with self._cache.lock, self._cache.transaction(self.model.config, len(each)):
                result = self._native_step(ids, counts)
            if result is not None:
                logits, trace = result
                self.calls.append(CallRecord(trace, "native", self._token_cost * len(ids), each, each, self._previews))
                return logits
        remaining = iter(ids)
        logits = self.feed([[next(remaining) for _ in range(count)] for count in each], "all")
        self._previews = list(self.calls[-1].previews)
        self._prepare_native_step(self.calls[-1].path == "native")
        return logits

    def recheck(self) -> None:
        self._prepare_native_step(self._native_step is not None)

    @torch.no_grad()
    def _forward(self, ids: Tensor, mask: Tensor | None, logits: LogitsMode, routes: bool) -> Logits:
        budgets, holds, seeds = zip(*self.rows, strict=True)
        output = self.model(ids, mask, budgets if routes else 1, self.cache, logits=logits, hold=holds, seed=seeds)
        counts, scored = output.row_counts()
        self.calls.append(CallRecord(output.trace, output.path, output.fixed_cost, counts, scored, output.row_previews))
        if output.logits is None:
            return np.empty((0, 0), np.float32)
        scores = output.logits.flatten(0, 1).float().cpu().numpy()
        return scores if logits == "last" or mask is None or mask.all() else scores[mask.numpy().ravel()]

    @torch.no_grad()
    def _prepare_native_step(self, was_native: bool) -> None:
        """If the last call ran natively, later steps can run the same kernels with much less Python around them."""
        model, self._native_step = self.model, None
        if was_native and isinstance(model, Decoder) and _can_bypass_forward(model):
            budgets, holds, seeds = zip(*self.rows, strict=True)
            policy, seed = model.policy_for(len(self.rows), budgets, holds), model.seed_for(len(self.rows), seeds)
            self._token_cost = Cost(1, full_macs=model.depth.full_macs) + model.head_cost(1, any(self._previews))
            self._native_step = model.native.step_function(model, policy, self.cache, seed)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_native_step": None}  # The step is bound to this batch's cache, and not to a copy.


def _can_bypass_forward(model: Decoder) -> bool:
    """A hook or a wrapper expects to see every call."""
    is_original = getattr(model.forward, "__func__", None) is Decoder.forward
    has_hooks = model._forward_hooks or model._forward_pre_hooks
    return is_original and not has_hooks and model.depth.positions_per_token == 1

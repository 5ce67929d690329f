"""Feeds new tokens to several sequences in one call of a model. Each has its own cache, budget and seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tarry.model.core.cost import Call, Rates
from tarry.model.core.head import Head
from tarry.model.core.noise import Seed
from tarry.model.core.policy import Policy
from tarry.model.decoder import Decoder
from tarry.model.native.runner import may_run
from tarry.model.output import LogitsMode
from tarry.model.padding import last_real
from tarry.model.plain.module import PlainModule

Logits = NDArray[np.float32]  # [..., vocabulary]
Hidden = NDArray[np.float32]  # [..., width], after the final norm


class RowOptions(NamedTuple):
    budget: float | None = None  # the share of the blocks' work to do; None is the model's default
    hold: bool = False  # whether thresholds adapt so that this row meets the budget, and not only text on average
    seed: int = 0  # of the model's own noise, as in random routing and variational neurons


class Feed(NamedTuple):
    """One sequence's part in a call. It may have several rows, which get the same tokens and differ in their seeds."""

    cache: Any
    rows: Sequence[RowOptions]
    ids: Sequence[int]  # They are not checked, so they must be in the vocabulary.


class Scores(NamedTuple):
    """What a call gives one feed."""

    logits: Logits  # [tokens or 1, rows, vocabulary]
    hidden: Hidden  # [tokens or 1, width]: the states behind its first row's logits


class NativeArguments(NamedTuple):
    """What a native step needs besides its tokens. It is kept while the rows' options stay the same."""

    model: Decoder
    policy: Policy
    seed: Seed
    head: Head
    rates: Rates


class Runner:
    """A native decoding step goes past `model.forward`, whose checks and conversions would slow a small model."""

    def __init__(self, model: Decoder | PlainModule) -> None:
        self.model = model
        self._rows: list[RowOptions] = []
        self._prepared: NativeArguments | None = None  # It is None if a step must call the model.

    def new_cache(self, rows: int) -> Any:
        cache = self.model.new_cache()
        cache.add_rows(rows)
        return cache

    def step(
        self, feeds: Sequence[Feed], logits: LogitsMode = "all", assume_unchanged: bool = False
    ) -> tuple[list[Scores], Call]:
        """Returns each feed's scores, unless no logits are asked for, and the record of the call.

        If it raises, the caches are as they were, or else refuse further calls. `assume_unchanged` says that no code
        that may change the model has run since the last step.
        """
        rows, counts = [row for feed in feeds for row in feed.rows], [len(feed.ids) for feed in feeds]
        longest = max(counts)
        ids = np.array([[*feed.ids, *[-1] * (longest - len(feed.ids))] for feed in feeds for _ in feed.rows])
        mask = None if min(counts) == longest else ids >= 0
        if not (assume_unchanged := assume_unchanged and rows == self._rows):
            self._prepare(rows)
        with feeds[0].cache.joined([feed.cache for feed in feeds]) as cache:
            native = (
                self._run_natively(ids, mask, cache, assume_unchanged) if self._prepared and logits == "all" else None
            )
            scores, call = native or self._call_model(ids, mask, cache, logits)
        if scores is None:
            return [], call
        parts, start = [], 0
        for feed, count in zip(feeds, counts if logits == "all" else [1] * len(feeds), strict=True):
            end = start + count * len(feed.rows)
            by_row = scores.logits[start:end].reshape(len(feed.rows), count, -1)
            parts.append(Scores(by_row.swapaxes(0, 1), scores.hidden[start : start + count]))
            start = end
        return parts, call

    @torch.no_grad()
    def _prepare(self, rows: list[RowOptions]) -> None:
        model, self._rows, self._prepared = self.model, [], None
        if isinstance(model, Decoder) and may_run(model) and _may_bypass_forward(model):
            budgets, holds, seeds = zip(*rows, strict=True)
            head = model.depth.head(model.head, policy := model.policy_for(len(rows), budgets, holds))
            self._prepared = NativeArguments(model, policy, model.seed_for(len(rows), seeds), head, model.rates(head))
        self._rows = rows

    def _run_natively(self, ids: Any, mask: Any, cache: Any, assume_unchanged: bool) -> tuple[Scores, Call] | None:
        assert self._prepared is not None
        model, policy, seed, head, rates = self._prepared
        with cache.lock, cache.transaction(model.config, len(ids), saves_large_states=False):
            result = model.native.run(
                model, ids, mask, policy, cache, seed, logits=True, assume_unchanged=assume_unchanged
            )
            if result is None:
                return None
            if (scores := result.logits) is None:  # This head could not be recorded.
                with torch.no_grad():
                    scores = head(torch.from_numpy(result.hidden), torch.tensor(result.counts)).numpy()
        return Scores(scores, result.hidden), Call(result.trace, "native", rates, result.counts, None)

    @torch.no_grad()
    def _call_model(self, ids: Any, mask: Any, cache: Any, logits: LogitsMode) -> tuple[Scores | None, Call]:
        budgets, holds, seeds = zip(*self._rows, strict=True)
        inputs: Any = torch.from_numpy(ids), None if mask is None else torch.from_numpy(mask)
        output = self.model(*inputs, budgets, cache, logits=logits, hold=holds, seed=seeds)
        call = Call(output.trace, output.path, output.rates, output.counts, output.head_runs)  # It frees the logits.
        if output.logits is None:
            return None, call
        hidden = output.hidden
        if logits == "last":
            hidden, mask = last_real(hidden, None if mask is None else inputs[1].to(hidden.device)), None
        arrays = (x.flatten(0, 1).float().cpu().numpy() for x in (output.logits, hidden))
        return Scores(*(x if mask is None else x[mask.ravel()] for x in arrays)), call


def _may_bypass_forward(model: Decoder) -> bool:
    """A hook or a wrapper expects to see every call."""
    is_original = getattr(model.forward, "__func__", None) is Decoder.forward
    has_hooks = model._forward_hooks or model._forward_pre_hooks
    return is_original and not has_hooks and model.depth.positions_per_token == 1

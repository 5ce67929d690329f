"""Runs a draft head. It starts from the hidden state that the model drew its last token from, so it reads no prompt."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tarry.checkpoint.model import Model
from tarry.engine.drafting import Draft
from tarry.engine.sampling import Vector
from tarry.kernels import process
from tarry.model.core.layers import Linear, matrix_lookup
from tarry.model.core.modules import Module
from tarry.model.draft_head import WINDOW, DraftHead, match_lengths
from tarry.model.native.function import Floats, NativeFunction
from tarry.model.native.runner import may_run
from tarry.model.native.snapshot import Snapshot
from tarry.model.native.tape import UnsupportedError

RARE_ROWS = 2 * WINDOW
NOTHING = np.zeros(1, np.float32)
FREQUENT, UNREAD = -1, -2  # These stand in for the row of a token that has none.


class _Step(Module):
    def __init__(self, model: Model, head: DraftHead) -> None:
        super().__init__()
        self.embedding, self.model_head, self.head = model.embedding, model.head, head

    def forward(self, ids: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.head(hidden, self.embedding(ids).to(hidden.device, hidden.dtype))
        return self.head.next_hidden(features), self.head.to_logits(features), self.head.to_bonuses(features)


class _Rows(Module):
    def __init__(self, head: Linear) -> None:
        super().__init__()
        self.head = head

    def forward(self, ids: Tensor, unused: Tensor) -> tuple[Tensor]:
        return (matrix_lookup(ids, self.head.matrix),)


def _function(module: Module, like: Tensor, model: Model) -> Callable[[list[int], list[Floats]], list[list[Floats]]]:
    """It takes each token's id and a vector `like` that one, and returns each token's outputs."""
    device = model.device

    @torch.no_grad()
    def in_pytorch(ids: list[int], vectors: list[Floats]) -> list[list[Floats]]:
        outputs = module(torch.tensor(ids, device=device), torch.from_numpy(np.stack(vectors)).to(like))
        return [list(parts) for parts in zip(*(x.float().numpy(force=True) for x in outputs), strict=True)]

    with suppress(UnsupportedError):
        return NativeFunction(module, len(like)) if may_run(model) else in_pytorch
    return in_pytorch


class PreparedHead:
    """A draft head with what it borrows from its model. Engines share it, under the lock."""

    @torch.no_grad()
    def __init__(self, model: Model, head: DraftHead) -> None:
        self._step, size = _Step(model, head), model.config.shape.vocab_size
        self._snapshot = Snapshot(self._step)
        # For each token, this gives the next hidden state, the frequent tokens' logits, and the bonuses.
        self.step = _function(self._step, head.hidden_mean, model)
        self._look_up = _function(_Rows(model.head), head.hidden_mean[:1], model)
        self._frequent = head.frequent_ids.numpy(force=True).clip(0, size - 1)
        # A rare token can be guessed once it has occurred, by its row of the model's head.
        self._rare_rows = np.empty((RARE_ROWS, head.config.model_width), np.float32)
        self._row_of, self._rows_used = np.full(size, UNREAD), 0
        self._row_of[self._frequent] = FREQUENT

    def is_valid(self, model: Model, assume_unchanged: bool) -> bool:
        if self._step.embedding is not model.embedding or self._step.model_head is not model.head:
            return False
        return self._snapshot.seems_unchanged(assume_unchanged) or self._snapshot.matches()

    def logits(self, window: NDArray[np.int64], hidden: Floats, frequent: Floats, bonuses: Floats) -> Vector:
        """Takes the latest tokens, and the outputs of their step."""
        logits = np.full(len(self._row_of), -np.inf, np.float32)
        logits[self._frequent] = frequent
        if len(rare := window[self._row_of[window] != FREQUENT]):
            logits[rare] = self._rows(rare) @ hidden
        lengths = match_lengths(window, slice(-1, None))[0]
        order = lengths.argsort()  # Of a token's several places, the last assigned counts.
        logits[window[order]] += bonuses[lengths[order]]
        return logits

    def _rows(self, rare: NDArray[np.int64]) -> Floats:
        if self._row_of[rare].min() == UNREAD:
            if self._rows_used + WINDOW > RARE_ROWS:
                self._row_of[self._row_of >= 0], self._rows_used = UNREAD, 0
            new = np.unique(rare[self._row_of[rare] == UNREAD])
            places = self._rows_used + np.arange(len(new))
            self._rare_rows[places] = [row for (row,) in self._look_up(new.tolist(), [NOTHING] * len(new))]
            self._row_of[new], self._rows_used = places, self._rows_used + len(new)
        return self._rare_rows[self._row_of[rare]]


class HeadDrafter:
    def __init__(self, model: Model, head: DraftHead, shared: list[PreparedHead]) -> None:
        """`shared` keeps the prepared head between engines."""
        self._model, self._head, self._shared = model, head, shared
        self.is_checked = False

    def backlog(self, draft: Draft) -> int:
        return 1

    def catch_up(self, draft: Draft) -> None:
        assert draft.sequence.hidden is not None
        draft.states.append(draft.sequence.hidden)

    def logits(self, drafts: list[Draft]) -> tuple[list[Vector], int]:
        with process.LOCK:
            if not (self._shared and self._shared[0].is_valid(self._model, self.is_checked)):
                self._shared[:] = [PreparedHead(self._model, self._head)]
            self.is_checked, prepared, outputs, fed = True, self._shared[0], {}, 0
            # A draft may have grown by other drafters' tokens, which the head must pass through.
            while behind := [draft for draft in drafts if len(draft.states) <= len(draft.ids) + 1]:
                ids = [[x.text[-1], *x.ids][len(x.states) - 1] for x in behind]
                for draft, output in zip(behind, prepared.step(ids, [x.states[-1] for x in behind]), strict=True):
                    draft.states.append(output[0])
                    outputs[draft] = output
                fed += len(behind)
            windows = (np.array(x.text[len(x.ids) - WINDOW :] + x.ids) for x in drafts)
            return [prepared.logits(window, *outputs[x]) for x, window in zip(drafts, windows, strict=True)], fed

"""Tarry's cache behind the interface that transformers' `generate` expects."""

from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.cache import Cache


class TarryCache(transformers.Cache):
    is_compileable = is_croppable = False

    def __init__(self, slots: Cache) -> None:
        super().__init__(layers=[])
        self.slots = slots
        self.columns = 0  # the length of the input so far, including padding
        # For each row, how far the caller's position_ids have been from its count of tokens, and of columns.
        self.position_offsets: dict[int, tuple[set[int], set[int]]] = {}

    @property
    def token_counts(self) -> list[int]:
        return (self.slots.lengths // self.slots.positions_per_token).tolist()

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.slots, offsets = self.slots.select_rows(beam_idx), self.position_offsets
        self.position_offsets = {new: offsets[old] for new, old in enumerate(beam_idx.tolist()) if old in offsets}

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.slots.rows).repeat_interleave(repeats))

    def reset(self) -> None:
        self.position_offsets = {}
        self.slots, self.columns = Cache(self.slots.owner, self.slots.positions_per_token), 0

    def crop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TarryError("a Tarry model does not support assisted decoding; generate without it")

    activate_past_recording = crop

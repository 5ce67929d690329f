"""Runs a draft model, which has a cache of its own for each sequence."""

from tarry.checkpoint.model import Model
from tarry.engine.draft_cache import DraftCache
from tarry.engine.drafting import Draft
from tarry.engine.sampling import Vector
from tarry.model.output import LogitsMode
from tarry.model.runner import Feed, RowOptions, Runner, Scores

ROWS = [RowOptions()]


class ModelDrafter:
    def __init__(self, model: Model) -> None:
        self._model, self._runner, self.is_checked = model, Runner(model), False

    def backlog(self, draft: Draft) -> int:
        return self._cache_of(draft).backlog(len(draft.text))

    def catch_up(self, draft: Draft) -> None:
        cache = self._cache_of(draft)
        if backlog := cache.settle(draft.text):
            self._feed({cache: backlog}, "none")
            cache.caught_up(draft.text, len(backlog))

    def logits(self, drafts: list[Draft]) -> tuple[list[Vector], int]:
        caches = map(self._cache_of, drafts)
        ids = {cache: cache.next_ids(draft.text, draft.ids) for draft, cache in zip(drafts, caches, strict=True)}
        parts = self._feed(ids, "all")
        for cache, fed in ids.items():
            cache.fed(fed)
        return [scores.logits[-1, 0] for scores in parts], sum(map(len, ids.values()))

    def _cache_of(self, draft: Draft) -> DraftCache:
        sequence = draft.sequence
        if sequence.draft_cache is None or sequence.draft_cache.model is not self._model:
            sequence.draft_cache = DraftCache(self._model)
        return sequence.draft_cache

    def _feed(self, ids: dict[DraftCache, list[int]], logits: LogitsMode) -> list[Scores]:
        """A token that the draft model lacks, such as one added to the model later, is fed as its first."""
        size = self._model.config.shape.vocab_size
        feeds = [Feed(x.cache, ROWS, [token * (token < size) for token in fed]) for x, fed in ids.items()]
        parts, _ = self._runner.step(feeds, logits, assume_unchanged=self.is_checked)
        self.is_checked = True
        return parts

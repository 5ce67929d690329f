"""What a draft model has read of one sequence.

It need not read it all, since it only guesses. So a long text costs it little time and memory, and may exceed its
context.
"""

from operator import eq
from typing import Any

from tarry.checkpoint.model import Model

FIRST, LAST = 64, 256  # Of a longer stretch of unread tokens, it reads only this many at each end.
LONGEST = 1536  # At this length it starts again.
MOST_TENTATIVE = 48  # A step feeds it at most this many tokens.


def longest_cache(model: Model) -> int:
    return max(2 * MOST_TENTATIVE, min(LONGEST, model.context_limit))


class DraftCache:
    """It holds tokens from before the index `_read`, and then tentative ones, which the text may not bear out."""

    def __init__(self, model: Model) -> None:
        self.model, self._room = model, longest_cache(model) - MOST_TENTATIVE
        self._clear()

    def _clear(self) -> None:
        self.cache: Any = self.model.new_cache()
        self.cache.add_rows(1)
        self._tentative: list[int] = []
        self._read = self._length = 0
        self._unbroken = 0  # It has left out no token from this index on.

    def backlog(self, length: int) -> int:
        """About how many tokens it must be fed, to guess the one after a text of this length."""
        return min(max(1, length - self._read - len(self._tentative)), FIRST + LAST)

    def settle(self, text: list[int]) -> list[int]:
        """Keeps the tentative tokens that the text has. Returns a long backlog, which `caught_up` must follow."""
        matches = map(eq, self._tentative, text[self._read : -1])
        self._keep([*matches, False].index(False))
        if self._length + self.backlog(len(text)) > self._room:
            self._clear()
        unread, most = text[self._read : -1], min(FIRST + LAST, self._room // 2)
        if len(unread) > most:
            first = most * FIRST // (FIRST + LAST)
            return unread[:first] + unread[len(unread) - (most - first) :]
        return unread if len(unread) > MOST_TENTATIVE // 2 else []

    def caught_up(self, text: list[int], fed: int) -> None:
        read = len(text) - 1
        if self._read + fed < read:  # At least half of what it was fed came after the gap.
            self._unbroken = read - fed // 2
        self._read, self._length = read, self._length + fed

    def next_ids(self, text: list[int], draft: list[int]) -> list[int]:
        """What to feed for a guess after the draft. `fed` must follow."""
        if not self._tentative:
            self.cache.mark()
        return (text[self._read :] + draft)[len(self._tentative) :]

    def fed(self, ids: list[int]) -> None:
        self._tentative += ids

    def for_prefix(self, length: int) -> "DraftCache | None":
        """Itself, cut back to serve a text that shares only this many tokens with its own, if it can be."""
        if (excess := self._read - length) > 0:
            if length < self._unbroken or self.cache.is_recurrent:
                return None
            self._tentative, self._read, self._length = [], length, self._length - excess
            self.cache.prefix(self._length, in_place=True)
        return self

    def _keep(self, count: int) -> None:
        if count < len(self._tentative):
            self.cache.rewind(len(self._tentative) - count)
        self._tentative, self._read, self._length = [], self._read + count, self._length + count

"""Prompt lookup: a drafter that continues an earlier occurrence of the last few tokens."""

from collections.abc import Sequence

from tarry.engine.estimates import Tally

NGRAMS = (4, 2)
LONGEST_MATCH = 8  # Longer matches are counted with these.


class PromptLookup:
    """It predicts the next token after every token, drafted or not, and so learns for free how often it is right."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = list(ids)
        self._ends = {tuple(ids[end - n : end]): end for n in NGRAMS for end in range(n, len(ids))}
        self._tallies = [Tally(match / (match + 4), weight=3, memory=20) for match in range(LONGEST_MATCH + 1)]
        self._next, self._match = self._look_up()  # the index of the predicted token, and how many before it match

    def add(self, token: int) -> None:
        ids = self._ids
        self._ends |= {tuple(ids[-n:]): len(ids) for n in NGRAMS}
        self._tallies[self._match].add(ids[self._next] == token)
        self._next, self._match = self._follow(self._next, self._match, token)

    def guess(self, draft: Sequence[int]) -> tuple[int, float] | None:
        """The token that would follow the draft, and its chance."""
        place, match, length = self._next, self._match, len(self._ids)
        try:
            for token in draft:
                place, match = self._follow(place, match, token)
            return (self._ids[place], self._tallies[match].rate) if match else None
        finally:
            del self._ids[length:]

    def _follow(self, place: int, match: int, token: int) -> tuple[int, int]:
        self._ids.append(token)
        return (place + 1, min(match + 1, LONGEST_MATCH)) if match and self._ids[place] == token else self._look_up()

    def _look_up(self) -> tuple[int, int]:
        ids = self._ids
        end = next((end for n in NGRAMS if (end := self._ends.get(tuple(ids[-n:])))), 0)
        longest = min(end, LONGEST_MATCH)
        return end, next((size for size in range(longest) if ids[end - 1 - size] != ids[-1 - size]), longest)

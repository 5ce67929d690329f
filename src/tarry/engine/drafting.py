"""Speculative decoding: a drafter guesses a sequence's next tokens, and the model checks them.

One pass gives the logits after every drafted token. The sequence samples from them in turn, as it would without a
draft, and goes on for as long as it draws the drafted token. So a draft changes neither greedy nor seeded text.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

NGRAMS = (4, 2)
LONGEST_MATCH = 8  # Longer matches are counted with these.
LONGEST_DRAFT = 11
PRIOR_TRIALS = 3
DECAY = 0.95


class Drafter(Protocol):
    """One sequence's. It is made from the tokens so far."""

    def add(self, token: int) -> None:
        """Takes each token that the sequence draws."""

    def draft(self, cost: float, longest: int) -> list[int]:
        """Up to `longest` next tokens, for as long as the chance that one is accepted is above `cost`."""


class PromptLookup:
    """A drafter that continues an earlier occurrence of the last few tokens.

    It predicts the next token after every token, drafted or not, and so learns for free how often it is right.
    """

    def __init__(self, prompt: Sequence[int]) -> None:
        self._ids = list(prompt)
        self._ends = {tuple(prompt[end - n : end]): end for n in NGRAMS for end in range(n, len(prompt))}
        self._hits, self._trials = [0.0] * (LONGEST_MATCH + 1), [0.0] * (LONGEST_MATCH + 1)  # by length of match
        self._next, self._match = 0, 0  # the index of the predicted token, and how many before it match
        self._look_up()

    def add(self, token: int) -> None:
        ids, match = self._ids, self._match
        self._ends |= {tuple(ids[-n:]): len(ids) for n in NGRAMS}
        is_hit = match > 0 and ids[self._next] == token
        self._hits[match] = DECAY * self._hits[match] + is_hit
        self._trials[match] = DECAY * self._trials[match] + 1
        ids.append(token)
        if is_hit:
            self._next, self._match = self._next + 1, min(match + 1, LONGEST_MATCH)
        else:
            self._look_up()

    def draft(self, cost: float, longest: int) -> list[int]:
        chance, draft = float(self._match > 0), list[int]()
        while len(draft) < min(longest, LONGEST_DRAFT):
            match, index = min(self._match + len(draft), LONGEST_MATCH), self._next + len(draft)
            prior = match / (match + 4)
            chance *= (self._hits[match] + PRIOR_TRIALS * prior) / (self._trials[match] + PRIOR_TRIALS)
            if chance <= cost:
                break
            draft.append(self._ids[index] if index < len(self._ids) else draft[index - len(self._ids)])
        return draft

    def _look_up(self) -> None:
        ids = self._ids
        self._next = end = next((end for n in NGRAMS if (end := self._ends.get(tuple(ids[-n:])))), 0)
        longest = min(end, LONGEST_MATCH)
        self._match = next((size for size in range(longest) if ids[end - 1 - size] != ids[-1 - size]), longest)


class DraftCost:
    """The time that a drafted token adds to a step, relative to the time for each token of a step without drafts.

    It is measured for each batch size. It nears 1 where arithmetic is the cost, and drafts then stop.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._excess = defaultdict[int, float](float)  # over the first guess

    def __call__(self, rows: int) -> float:
        return _first_guess(rows) + self._excess[rows] if rows in self._seconds else 1.0

    def observe(self, rows: int, drafted: int, seconds: float) -> None:
        plain = self._seconds.get(rows, seconds)
        if not drafted:
            self._seconds[rows] = plain + 0.2 * (min(seconds, 2 * plain) - plain)
            self._excess[rows] *= 0.998  # A cost that stopped all drafts is tried again in time.
        elif rows in self._seconds:
            cost = min(max((seconds / plain - 1) * rows / drafted, 0.05), 2)
            self._excess[rows] += 0.15 * (cost - self(rows))


def _first_guess(rows: int) -> float:
    return rows / (rows + 3)

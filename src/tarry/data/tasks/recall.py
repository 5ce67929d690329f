"""Associative recall (MQAR, arXiv 2312.04927), and its repeated form (arXiv 2410.17980). The level counts the pairs.

Keys are capitals and values are small letters, and both continue into other characters. A row begins with its pairs.
At each later key, the target is the value that followed it last: in `AxByBzAz`, y and then x.
"""

from random import Random
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import ClassVar, Self

from pydantic import Field, model_validator

from tarry.checkpoint.tokenizer import BYTE_ALPHABET
from tarry.data.tasks.task import UNSCORED, Example, Levels, Marking, Task

_NON_LETTERS = "".join(sorted(set(BYTE_ALPHABET) - set(ascii_letters)))
KEYS, VALUES = ascii_uppercase + _NON_LETTERS[::2], ascii_lowercase + _NON_LETTERS[1::2]
DISTANCE_EXPONENT = 0.99  # a query's probability falls with this power of its distance


class Recall(Task):
    name: ClassVar[str] = "recall"
    marking: ClassVar[Marking] = "each"

    levels: Levels = (4, 8, 16)
    symbols: int = Field(default=64, ge=2, le=len(KEYS))
    """The number of keys to draw from, and of values."""
    spacing: int = Field(default=2, ge=2, le=1024)
    """The length of a row, as a multiple of the length of its initial pairs."""
    repeated: bool = False
    """Whether a key may be asked for and given a new value many times."""

    @model_validator(mode="after")
    def _check_enough_symbols(self) -> Self:
        if not self.repeated and 2 * max(self.levels) > self.symbols:
            raise ValueError(f"the longer test needs {2 * max(self.levels)} symbols; raise symbols or lower the levels")
        return self

    def attempt(self, random: Random, level: int) -> Example:
        keys, values = KEYS[: self.symbols], VALUES[: self.symbols]
        draw = random.choices if self.repeated else random.sample
        initial_keys = draw(keys, k=level)
        row = [symbol for pair in zip(initial_keys, draw(values, k=level), strict=True) for symbol in pair]
        slots = level * (self.spacing - 1)
        row += random.choices(values, k=2 * slots)
        # Sorting by exponential variates gives a weighted draw without replacement.
        query_slots = sorted(range(slots), key=lambda slot: random.expovariate((slot + 1) ** -DISTANCE_EXPONENT))
        queries = random.choices(initial_keys, k=level) if self.repeated else initial_keys
        for slot, key in zip(query_slots, queries, strict=False):
            row[2 * (level + slot)] = key

        latest: dict[str, str] = {}
        targets = ""
        for first, second in zip(row[::2], row[1::2], strict=True):
            targets += latest.get(first, UNSCORED) + UNSCORED
            if first in keys:
                latest[first] = second
        return Example("".join(row), targets, answer_length=None)

"""p-hop induction (Saunshi et al., arXiv 2502.17416). The level is the number of hops.

A hop goes from a letter to the one that followed its latest earlier copy. The first starts at the last letter.
`abcacba` leads to c, then a, then b. A capital after the letters gives the level: A for 1, B for 2.
"""

from random import Random
from string import ascii_uppercase
from typing import ClassVar, Self

from pydantic import Field, model_validator

from tarry.data.tasks.task import Example, Levels, Task

LETTERS = "abcd"


class Hops(Task):
    name: ClassVar[str] = "hops"

    levels: Levels = (1, 2, 3, 4)
    length: int = Field(default=32, ge=4, le=65_536)
    """Letters in an example; the longer test has twice as many."""

    @model_validator(mode="after")
    def _check_hops_fit(self) -> Self:
        if max(self.levels) > min(len(ascii_uppercase), self.length // 4):
            raise ValueError(f"{max(self.levels)} hops are too many: at most 26, and a quarter of the length")
        return self

    def attempt(self, random: Random, level: int) -> Example | None:
        indices = [random.randrange(len(LETTERS))]
        for step in random.choices(range(1, len(LETTERS)), k=self.length - 1):  # equal neighbours would end a chain
            indices.append((indices[-1] + step) % len(LETTERS))
        letters, position = "".join(LETTERS[index] for index in indices), self.length - 1
        for _ in range(level):
            position = letters.rfind(letters[position], 0, position) + 1
            if position == 0:
                return None
        return Example.of(letters + ascii_uppercase[level - 1], letters[position])

    def longer(self) -> Self:
        return self.model_copy(update={"length": 2 * self.length})

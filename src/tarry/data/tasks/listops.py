"""ListOps (Nangia and Bowman, arXiv 1804.06028). The level is the length in tens of tokens, rounded up.

`[MAX 2 9 [MIN 4 7 ] 0 ]` is 9. Each token is one character here, so that the prompt is `>29<47]0]=`.
"""

import statistics
from collections.abc import Callable
from random import Random
from typing import ClassVar, Self

from pydantic import model_validator

from tarry.data.tasks.task import Example, Levels
from tarry.data.tasks.trees import TreeTask

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "<": min,
    ">": max,
    "~": lambda values: int(statistics.median(values)),
    "+": lambda values: sum(values) % 10,
}
DEPTH, OPERATOR_SHARE, TOKENS_PER_LEVEL, HIGHEST_LEVEL = 20, 0.25, 10, 20


def _draw_list(random: Random, depth: int, tokens: list[str], longest: int) -> int:
    """Appends a list's tokens, and returns its value. It gives up when they are too many."""
    tokens.append(operator := random.choice(tuple(OPERATORS)))
    values = []
    for _ in range(random.randint(2, 5)):
        if depth + 1 < DEPTH and len(tokens) < longest and random.random() < OPERATOR_SHARE:
            values.append(_draw_list(random, depth + 1, tokens, longest))
        else:
            values.append(random.randrange(10))
            tokens.append(str(values[-1]))
    tokens.append("]")
    return OPERATORS[operator](values)


class ListOps(TreeTask):
    name: ClassVar[str] = "listops"
    opening, closing, atoms = "".join(OPERATORS), "]", "0123456789"
    spelling: ClassVar = {"[MIN": "<", "[MAX": ">", "[MED": "~", "[SM": "+"}

    levels: Levels = (1, 2, 3, 4, 5)

    @model_validator(mode="after")
    def _check_lists_are_drawn(self) -> Self:
        if max(self.levels) > HIGHEST_LEVEL:
            raise ValueError(f"levels go up to {HIGHEST_LEVEL}, since longer lists are seldom drawn")
        return self

    def attempt(self, random: Random, level: int) -> Example | None:
        tokens: list[str] = []
        value = _draw_list(random, 1, tokens, TOKENS_PER_LEVEL * level)
        return Example.of("".join(tokens) + "=", str(value)) if -(-len(tokens) // TOKENS_PER_LEVEL) == level else None

    def draw_batch(self, random: Random, size: int) -> list[Example]:
        """A batch has one level, since a recurrent model takes as many steps as its longest row."""
        level = random.choice(self.levels)
        return [self.draw(random, level, "training") for _ in range(size)]

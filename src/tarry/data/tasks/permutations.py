"""Products of permutations. The level is their count.

A letter or digit names each even permutation of five items, in lexicographic order. The first of a row acts first.
Training asks for the product so far at every place but those that would answer a held-out example. A test asks for the
last alone.
"""

from functools import cache
from itertools import combinations, permutations
from random import Random
from string import ascii_letters, digits
from typing import ClassVar

from pydantic import Field

from tarry.data.tasks.task import UNSCORED, Example, Levels, Task, split_of

NAMES = ascii_letters + digits


@cache
def _products(items: int) -> list[list[int]]:
    """[second][first], by their numbers in the group."""
    group = [own for own in permutations(range(items)) if sum(a > b for a, b in combinations(own, 2)) % 2 == 0]
    return [[group.index(tuple(second[item] for item in first)) for first in group] for second in group]


class Permutations(Task):
    name: ClassVar[str] = "permutations"

    levels: Levels = (2, 4, 6, 8)
    items: int = Field(default=5, ge=3, le=5)
    """That are permuted. 5 give a group of 60, for which no shortcut of constant depth is known."""

    def attempt(self, random: Random, level: int) -> Example:
        table = _products(self.items)
        factors = random.choices(range(len(table)), k=level)
        so_far = factors[:1]
        for factor in factors[1:]:
            so_far.append(table[factor][so_far[-1]])
        text, targets = "".join(NAMES[own] for own in factors), [NAMES[own] for own in so_far]
        for shorter in self.levels:
            if shorter < level and split_of(text[:shorter]) != "training":
                targets[shorter - 1] = UNSCORED
        return Example(text, "".join(targets))

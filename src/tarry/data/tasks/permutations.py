"""Products of permutations. The level is their count.

A letter or digit names each even permutation of five items, in lexicographic order. The leftmost one acts first.
Training asks for the running product at every position, except where that would answer a held-out example. A test asks
only for the final product.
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
def _multiplication_table(items: int) -> list[list[int]]:
    """Returns the group's multiplication table: table[second][first] is the index of the product."""
    group = [order for order in permutations(range(items)) if sum(a > b for a, b in combinations(order, 2)) % 2 == 0]
    return [[group.index(tuple(second[item] for item in first)) for first in group] for second in group]


class Permutations(Task):
    name: ClassVar[str] = "permutations"

    levels: Levels = (2, 4, 6, 8)
    items: int = Field(default=5, ge=3, le=5)
    """The number of items that are permuted. 5 give a group of 60, for which no shortcut of constant depth is known."""

    def attempt(self, random: Random, level: int) -> Example:
        table = _multiplication_table(self.items)
        factors = random.choices(range(len(table)), k=level)
        products = factors[:1]
        for factor in factors[1:]:
            products.append(table[factor][products[-1]])
        text = "".join(NAMES[factor] for factor in factors)
        targets = [NAMES[product] for product in products]
        for shorter in self.levels:
            if shorter < level and split_of(text[:shorter]) != "training":
                targets[shorter - 1] = UNSCORED
        return Example(text, "".join(targets))

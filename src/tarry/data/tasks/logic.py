"""Logical inference (as used in arXiv 2310.07096). The level is the larger formula's number of operators.

`(a(&b)),(~a)?` asks how "a and b" relates to "not a". Over all assignments, they are `=` equal, the first `<` implies
or `>` is implied by the second, `^` each the other's negation, `|` never both, `v` never neither, or `#` none of these.
"""

import zlib
from collections import defaultdict
from functools import lru_cache
from itertools import islice, repeat
from random import Random
from typing import ClassVar, NamedTuple, Self

from pydantic import Field, model_validator

from tarry.data.tasks.task import Example, Levels, Split
from tarry.data.tasks.trees import TreeTask
from tarry.errors import TarryError

VARIABLES = "abcdef"
VARIABLES_PER_EXAMPLE = 4
SIZE_BUDGET = 12  # each binary operator halves it for its operands
HIGHEST_LEVEL = 12
ASSIGNMENTS = 2 ** len(VARIABLES)
ALWAYS = 2**ASSIGNMENTS - 1
TRUTH = {name: sum(1 << row for row in range(ASSIGNMENTS) if row >> bit & 1) for bit, name in enumerate(VARIABLES)}
# 15% are for testing, as published. Validation takes its share from the rest.
PUBLISHED_SPLITS: list[Split] = [*["test"] * 3, "validation", *["training"] * 16]  # type: ignore[list-item]


class Formula(NamedTuple):
    text: str
    truth: int  # a bit for each assignment
    operators: int


def _draw_formula(random: Random, variables: list[str], budget: int) -> Formula:
    if budget >= 2 and random.random() < 4 / 9:
        left, right = (_draw_formula(random, variables, budget // 2) for _ in range(2))
        sign = random.choice("&|")
        truth = left.truth & right.truth if sign == "&" else left.truth | right.truth
        formula = Formula(f"({left.text}({sign}{right.text}))", truth, left.operators + right.operators + 1)
    else:
        name = random.choice(variables)
        formula = Formula(name, TRUTH[name], 0)
    if random.random() < 1 / 3:
        return Formula(f"(~{formula.text})", ALWAYS ^ formula.truth, formula.operators + 1)
    return formula


def _relation(x: int, y: int) -> str:
    if x & y in (x, y):
        return "=" if x == y else "<" if x & y == x else ">"
    is_exhaustive = x | y == ALWAYS
    if x & y == 0:
        return "^" if is_exhaustive else "|"
    return "v" if is_exhaustive else "#"


def _draw_pair(random: Random) -> tuple[int, Example] | None:
    """Returns the level too. A tautology or a contradiction is rejected."""
    variables = random.sample(VARIABLES, VARIABLES_PER_EXAMPLE)
    x, y = (_draw_formula(random, variables, SIZE_BUDGET) for _ in range(2))
    if {x.truth, y.truth} & {0, ALWAYS}:
        return None
    level = min(HIGHEST_LEVEL, max(x.operators, y.operators))
    return level, Example.of(f"{x.text},{y.text}?", _relation(x.truth, y.truth))


class Logic(TreeTask):
    name: ClassVar[str] = "logic"
    separator, opening, closing, atoms = ",", "(", ")", VARIABLES + "&|~"
    spelling: ClassVar = {"and": "&", "or": "|", "not": "~"}

    levels: Levels = (1, 2, 3, 4, 5, 6)

    @model_validator(mode="after")
    def _check_longer_test_exists(self) -> Self:
        if max(self.levels) >= HIGHEST_LEVEL:
            raise ValueError(f"levels must stay below {HIGHEST_LEVEL}, where the longer test ends")
        return self

    def attempt(self, random: Random, level: int) -> Example | None:
        drawn = _draw_pair(random)
        return drawn[1] if drawn and drawn[0] == level else None

    def longer(self) -> Self:
        return self.model_copy(update={"levels": tuple(range(max(self.levels) + 1, HIGHEST_LEVEL + 1))})


@lru_cache(maxsize=1)
def _data_set(pairs: int) -> dict[tuple[int, Split], list[Example]]:
    """The distinct pairs, by level and split. Those of two bare variables count as level 1."""
    random, bins = Random(0), defaultdict(list)
    draws = islice(filter(None, map(_draw_pair, repeat(random))), pairs)
    for level, example in dict.fromkeys(draws):
        bins[max(1, level), PUBLISHED_SPLITS[zlib.crc32(example.text.encode()) % len(PUBLISHED_SPLITS)]].append(example)
    return bins


class PublishedLogic(Logic):
    """The data set of Bowman et al. (arXiv 1506.04834): a fixed one, in which levels keep their natural frequencies."""

    name: ClassVar[str] = "published-logic"

    pairs: int = Field(default=500_000, gt=0, le=2_000_000)
    """The number that are drawn, before duplicates are removed."""

    def draw(self, random: Random, level: int, split: Split) -> Example:
        return random.choice(self._examples(level, split))

    def draw_batch(self, random: Random, size: int) -> list[Example]:
        weights = [len(self._examples(level, "training")) for level in self.levels]
        return [self.draw(random, level, "training") for level in random.choices(self.levels, weights, k=size)]

    def held_out(self, level: int, split: Split, count: int) -> list[Example]:
        return self._examples(level, split)[:count]

    def _examples(self, level: int, split: Split) -> list[Example]:
        if not (examples := _data_set(self.pairs)[level, split]):
            raise TarryError(f"{self.pairs:,} pairs give no {split} example at level {level}; raise pairs")
        return examples

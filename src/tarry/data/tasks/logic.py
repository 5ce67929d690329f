"""Logical inference (as used in arXiv 2310.07096). The level is the larger formula's number of operators.

`(a(&b)),(~a)?` asks how "a and b" relates to "not a". Over all assignments, they are `=` equal, the first `<` implies
or `>` is implied by the second, `^` each the other's negation, `|` never both, `v` never neither, or `#` none of these.
"""

from random import Random
from typing import ClassVar, NamedTuple, Self

from pydantic import model_validator

from tarry.data.tasks.task import Example, Levels, Task

VARIABLES = "abcdef"
VARIABLES_PER_EXAMPLE = 4
SIZE_BUDGET = 12  # each binary operator halves it for its operands
HIGHEST_LEVEL = 12
ASSIGNMENTS = 2 ** len(VARIABLES)
ALWAYS = 2**ASSIGNMENTS - 1
TRUTH = {name: sum(1 << row for row in range(ASSIGNMENTS) if row >> bit & 1) for bit, name in enumerate(VARIABLES)}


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


class Logic(Task):
    name: ClassVar[str] = "logic"

    levels: Levels = (1, 2, 3, 4, 5, 6)

    @model_validator(mode="after")
    def _check_longer_test_exists(self) -> Self:
        if max(self.levels) >= HIGHEST_LEVEL:
            raise ValueError(f"levels must stay below {HIGHEST_LEVEL}, where the longer test ends")
        return self

    def attempt(self, random: Random, level: int) -> Example | None:
        variables = random.sample(VARIABLES, VARIABLES_PER_EXAMPLE)
        x, y = (_draw_formula(random, variables, SIZE_BUDGET) for _ in range(2))
        if min(HIGHEST_LEVEL, max(x.operators, y.operators)) != level or {x.truth, y.truth} & {0, ALWAYS}:
            return None
        return Example.of(f"{x.text},{y.text}?", _relation(x.truth, y.truth))

    def longer(self) -> Self:
        return self.model_copy(update={"levels": tuple(range(max(self.levels) + 1, HIGHEST_LEVEL + 1))})

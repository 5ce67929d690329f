"""Implicit reasoning on a knowledge graph (arXiv 2504.03635).

Training reads triples such as `Q17P3Q942.`. A test asks for the tail of one that was never shown, but that follows
from those shown by one application of a hidden rule.
"""

from collections import Counter
from functools import lru_cache
from random import Random
from typing import ClassVar, NamedTuple, Self

from pydantic import PositiveInt, model_validator

from tarry.data.tasks.graph import Edges, GraphSettings, Rule, Triple, grow
from tarry.data.tasks.task import Example, Levels, Marking, Split, Task
from tarry.errors import TarryError

OPTIONS = 10
FEWEST_HELD_OUT = 20
PLAUSIBLE_DRAWS = 200


class Knowledge(NamedTuple):
    rules: list[Rule]
    splits: dict[Split, list[Triple]]
    everything: Edges  # the triples that were left out of training too
    taught: Edges


class Question(NamedTuple):
    options: list[Example]  # the first is right
    frequencies: list[int]  # of each one's tail with this relation, in training


@lru_cache(maxsize=2)
def _knowledge(settings: GraphSettings) -> Knowledge:
    random = Random(settings.seed)
    rules, *kinds = grow(settings, random)
    names = random.sample(range(settings.entities), settings.entities)  # the order of creation would leak structure
    atomic, deducible = ([(names[head], relation, names[tail]) for head, relation, tail in own] for own in kinds)
    deduced, training = round(settings.deducible * settings.triples), []
    for kind, pool, count in (("atomic", atomic, settings.triples - deduced), ("deducible", deducible, deduced)):
        if len(pool) < count:
            raise TarryError(
                f"this graph has {len(pool)} {kind} triples, not {count}; lower triples, or raise entities or edges"
            )
        training += random.sample(pool, count)

    taught, met = Edges(training), {relation for _, relation, _ in training}
    derived = {
        (head, implied, tail)
        for implied, body in rules
        for head in list(taught.tails[body[0]] if implied in met else ())
        for tail in taught.follow(head, body)
    }
    held_out = sorted(derived.intersection(deducible).difference(training))
    if len(held_out) < FEWEST_HELD_OUT:
        raise TarryError(f"only {len(held_out)} unseen triples follow from the training set; change triples or rules")
    random.shuffle(held_out)
    splits: dict[Split, list[Triple]] = {"training": training, "validation": held_out[::2], "test": held_out[1::2]}
    return Knowledge(rules, splits, Edges([*atomic, *deducible, *sorted(derived)]), taught)


def _example(head: int, relation: int, tail: int) -> Example:
    spelt = f"Q{head}P{relation}Q{tail}."
    return Example(spelt[:-1], spelt[1:], len(f"{tail}."))


class KnowledgeGraph(Task, GraphSettings):
    name: ClassVar[str] = "graph"
    marking: ClassVar[Marking] = "choice"

    levels: Levels = (1,)
    examples: PositiveInt = 1000
    """Questions in a test, if the graph has as many."""

    @model_validator(mode="after")
    def _has_one_level(self) -> Self:
        self.refuse_changed("levels", because="on a graph")
        return self

    @property
    def knowledge(self) -> Knowledge:
        return _knowledge(GraphSettings(**self.model_dump(include=set(GraphSettings.model_fields))))

    def draw(self, random: Random, level: int, split: Split) -> Example:
        return _example(*random.choice(self.knowledge.splits[split]))

    def held_out(self, level: int, split: Split, count: int) -> list[Example]:
        return [_example(*triple) for triple in self._first(split, count)]

    def questions(self, split: Split, plausible: bool = False) -> list[Question]:
        """Wrong options are entities that the head neither has nor can be deduced to have under the relation.

        `plausible` ones are drawn as the relation's tails are, so that frequency gives little away.
        """
        knowledge, random, questions = self.knowledge, Random(split), []
        frequency = Counter((relation, tail) for _, relation, tail in knowledge.splits["training"])
        for head, relation, tail in self._first(split, self.examples):
            right = knowledge.everything.of(head, relation)
            drawn = random.sample(range(self.entities), min(self.entities, len(right) + OPTIONS))
            if plausible and (pool := knowledge.taught.pools[relation, True]):
                drawn = [*random.sample(pool, min(len(pool), PLAUSIBLE_DRAWS)), *drawn]
            tails = [tail, *(other for other in dict.fromkeys(drawn) if other not in right)][:OPTIONS]
            if len(tails) < OPTIONS:
                raise TarryError(f"too few entities are wrong answers to Q{head}P{relation}; raise entities")
            options = [_example(head, relation, own) for own in tails]
            questions.append(Question(options, [frequency[relation, own] for own in tails]))
        return questions

    def _first(self, split: Split, count: int) -> list[Triple]:
        triples = self.knowledge.splits[split]
        return Random(split).sample(triples, len(triples))[:count]

"""Implicit reasoning on a knowledge graph (arXiv 2504.03635).

Training reads triples such as `Q17P3Q942.`. A test asks for the tail of one that was never shown, but that follows
from those shown by one application of a hidden rule.
"""

from collections import Counter
from functools import lru_cache
from random import Random
from typing import ClassVar, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from tarry import limits
from tarry.data.tasks.graph import Edges, GraphSettings, Rule, Triple, grow_graph
from tarry.data.tasks.task import Example, Levels, Marking, Split, Task
from tarry.errors import TarryError

OPTIONS = 10
MIN_HELD_OUT = 20
PLAUSIBLE_DRAWS = 200


class Knowledge(NamedTuple):
    rules: list[Rule]
    splits: dict[Split, list[Triple]]
    all_edges: Edges  # includes the triples that were left out of training
    training_edges: Edges


class Question(NamedTuple):
    options: list[Example]  # the first is correct
    frequencies: list[int]  # how often training has each option's tail with this relation


@lru_cache(maxsize=2)
def _build_knowledge(settings: GraphSettings) -> Knowledge:
    random = Random(settings.seed)
    graph = grow_graph(settings, random)
    names = random.sample(range(settings.entities), settings.entities)  # the order of creation would leak structure
    atomic = [(names[head], relation, names[tail]) for head, relation, tail in graph.atomic]
    deducible = [(names[head], relation, names[tail]) for head, relation, tail in graph.deducible]
    deducible_count = round(settings.deducible * settings.triples)
    atomic_count = settings.triples - deducible_count
    training: list[Triple] = []
    for kind, pool, count in (("atomic", atomic, atomic_count), ("deducible", deducible, deducible_count)):
        if len(pool) < count:
            raise TarryError(
                f"this graph has {len(pool)} {kind} triples, not {count}; lower triples, or raise entities or edges"
            )
        training += random.sample(pool, count)

    training_edges = Edges(training)
    training_relations = {relation for _, relation, _ in training}
    derived = {
        (head, implied, tail)
        for implied, body in graph.rules
        for head in list(training_edges.tails[body[0]] if implied in training_relations else ())
        for tail in training_edges.follow(head, body)
    }
    held_out = sorted(derived.intersection(deducible).difference(training))
    if len(held_out) < MIN_HELD_OUT:
        raise TarryError(f"only {len(held_out)} unseen triples follow from the training set; change triples or rules")
    random.shuffle(held_out)
    splits: dict[Split, list[Triple]] = {"training": training, "validation": held_out[::2], "test": held_out[1::2]}
    return Knowledge(graph.rules, splits, Edges([*atomic, *deducible, *sorted(derived)]), training_edges)


def _example(head: int, relation: int, tail: int) -> Example:
    text = f"Q{head}P{relation}Q{tail}."
    return Example(text[:-1], text[1:], len(f"{tail}."))


class KnowledgeGraph(Task, GraphSettings):
    name: ClassVar[str] = "graph"
    marking: ClassVar[Marking] = "choice"

    levels: Levels = (1,)
    examples: PositiveInt = Field(default=1000, le=limits.EXAMPLES)
    """Questions in a test, if the graph has as many."""

    @model_validator(mode="after")
    def _check_levels_unchanged(self) -> Self:
        self.require_defaults("levels", because="on a graph")
        return self

    @property
    def knowledge(self) -> Knowledge:
        return _build_knowledge(GraphSettings(**self.model_dump(include=set(GraphSettings.model_fields))))

    def draw(self, random: Random, level: int, split: Split) -> Example:
        return _example(*random.choice(self.knowledge.splits[split]))

    def held_out(self, level: int, split: Split, count: int) -> list[Example]:
        return [_example(*triple) for triple in self._sample_triples(split, count)]

    def questions(self, split: Split, plausible: bool = False) -> list[Question]:
        """Wrong options are entities that the head neither has nor can be deduced to have under the relation.

        With `plausible`, they are drawn from the relation's tails in training, so that frequency is a poor clue.
        """
        knowledge, random, questions = self.knowledge, Random(split), []
        frequency = Counter((relation, tail) for _, relation, tail in knowledge.splits["training"])
        for head, relation, tail in self._sample_triples(split, self.examples):
            correct_tails = knowledge.all_edges.tails_of(head, relation)
            drawn = random.sample(range(self.entities), min(self.entities, len(correct_tails) + OPTIONS))
            if plausible and (pool := knowledge.training_edges.pools[relation, True]):
                drawn = [*random.sample(pool, min(len(pool), PLAUSIBLE_DRAWS)), *drawn]
            tails = [tail, *(other for other in dict.fromkeys(drawn) if other not in correct_tails)][:OPTIONS]
            if len(tails) < OPTIONS:
                raise TarryError(f"too few entities are wrong answers to Q{head}P{relation}; raise entities")
            options = [_example(head, relation, option) for option in tails]
            questions.append(Question(options, [frequency[relation, option] for option in tails]))
        return questions

    def _sample_triples(self, split: Split, count: int) -> list[Triple]:
        triples = self.knowledge.splits[split]
        return Random(split).sample(triples, len(triples))[:count]

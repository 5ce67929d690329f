"""A knowledge graph that grows under hidden rules (arXiv 2504.03635)."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from random import Random
from typing import NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from tarry import limits
from tarry.errors import TarryError
from tarry.settings import Settings

BODY_LENGTHS = (2, 3, 4)
DEDUCTION_ROUNDS = 10
MAX_IMPLIED = 32  # edges that one rule adds at one entity; without a limit, hubs would join every pair
MAX_REDRAWS = 100

Triple = tuple[int, int, int]  # head, relation, tail
End = tuple[int, bool]  # a relation, and whether its edge is outgoing


class GraphSettings(Settings):
    entities: int = Field(default=1000, ge=20, le=100_000)
    relations: int = Field(default=10, ge=3, le=10_000)
    rules: PositiveInt = Field(default=5, le=limits.REPEATS)
    """The number of rules that imply edges."""
    triples: int = Field(default=10_000, ge=10, le=limits.EXAMPLES)
    """The number of triples in the training set."""
    deducible: float = Field(default=0.5, ge=0, lt=1)
    """The share of training triples that follow from a rule."""
    edges: int = Field(default=8, ge=1, le=100)
    """The number of edges that each new entity gets."""
    seed: NonNegativeInt = 0
    """The seed of the graph."""


class Rule(NamedTuple):
    """A path along `body` implies an edge between its ends."""

    implied: int
    body: tuple[int, ...]


class Edges:
    def __init__(self, triples: Iterable[Triple] = ()) -> None:
        self.tails: dict[int, dict[int, set[int]]] = defaultdict(dict)  # by relation and head
        self.pools: dict[End, list[int]] = defaultdict(list)  # the entity at the far end of each edge
        for triple in triples:
            self.add(*triple)

    def add(self, head: int, relation: int, tail: int) -> bool:
        """Returns whether the edge is new."""
        if tail in (known := self.tails[relation].setdefault(head, set())):
            return False
        known.add(tail)
        self.pools[relation, True].append(tail)
        self.pools[relation, False].append(head)
        return True

    def tails_of(self, head: int, relation: int) -> set[int]:
        return self.tails[relation].get(head, set())

    def follow(self, head: int, body: Sequence[int]) -> set[int]:
        reached = {head}
        for relation in body:
            reached = set().union(*(self.tails_of(entity, relation) for entity in reached))
        return reached

    def triples(self) -> list[Triple]:
        return sorted((h, r, t) for r, by_head in self.tails.items() for h, tails in by_head.items() for t in tails)


class Graph(NamedTuple):
    rules: list[Rule]  # the active ones
    atomic: list[Triple]
    deducible: list[Triple]


def grow_graph(settings: GraphSettings, random: Random) -> Graph:
    rules = _draw_rules(settings, random)
    active, edges, deduced = random.sample(rules, settings.rules), Edges(), set[Triple]()
    body_ends = sorted({(relation, out) for rule in rules for relation in rule.body for out in (True, False)})
    neighbours = _neighbours(rules, body_ends)

    # The graph starts with copies of every rule on new entities, until each pool is large enough to draw from.
    next_entity = 0
    while any(len(set(edges.pools[end])) < settings.edges for end in body_ends):
        for implied, body in rules:
            for step, relation in enumerate(body):
                edges.add(next_entity + step, relation, next_entity + step + 1)
            edges.add(next_entity, implied, next_entity + len(body))
            next_entity += len(body) + 1
        if next_entity > settings.entities:
            raise TarryError(f"the rules alone need over {settings.entities} entities; raise entities or lower edges")

    for entity in range(next_entity, settings.entities):
        choices = body_ends
        for _ in range(settings.edges):
            relation, outgoing = end = random.choice(choices)
            for _ in range(MAX_REDRAWS):  # a draw from the pool is preferential attachment
                other = random.choice(edges.pools[end])
                head, tail = (entity, other) if outgoing else (other, entity)
                if other != entity and edges.add(head, relation, tail):
                    break
            if not (choices := neighbours[end]):
                break
        if (settings.entities - entity) % (settings.entities // DEDUCTION_ROUNDS) == 0:
            deduced.update(_deduce(edges, active, random))
    deduced.update(_deduce(edges, active, random))
    return Graph(active, [triple for triple in edges.triples() if triple not in deduced], sorted(deduced))


def _draw_rules(settings: GraphSettings, random: Random) -> list[Rule]:
    rules: list[Rule] = []
    wanted = max(settings.relations // 2, settings.rules)
    for _ in range(MAX_REDRAWS * wanted):
        implied, *body = random.choices(range(settings.relations), k=1 + random.choice(BODY_LENGTHS))
        if (rule := Rule(implied, tuple(body))) not in rules and _is_acyclic([*rules, rule]):
            rules.append(rule)
        if len(rules) == wanted:
            return rules
    raise TarryError(f"{settings.relations} relations do not allow {wanted} rules without a cycle; raise relations")


def _is_acyclic(rules: Iterable[Rule]) -> bool:
    order: TopologicalSorter[int] = TopologicalSorter()
    for implied, body in rules:
        order.add(implied, *body)
    try:
        order.prepare()
    except CycleError:
        return False
    return True


def _neighbours(rules: Iterable[Rule], allowed: Sequence[End]) -> dict[End, list[End]]:
    """Returns, for each end, the ends that meet it at one entity in some rule."""
    meeting = defaultdict(set)
    for implied, body in rules:
        middle = [((before, False), (after, True)) for before, after in pairwise(body)]
        for one, other in [((implied, True), (body[0], True)), *middle, ((body[-1], False), (implied, False))]:
            meeting[one].add(other)
            meeting[other].add(one)
    return {end: sorted(meeting[end].intersection(allowed)) for end in allowed}


def _deduce(edges: Edges, rules: Iterable[Rule], random: Random) -> list[Triple]:
    """Adds the edges that the rules imply, and returns them together with implied edges that already existed."""
    deduced = []
    for implied, body in rules:
        for head in sorted(edges.tails[body[0]]):
            reached = edges.follow(head, body)
            known = reached & edges.tails_of(head, implied)
            new = random.sample(sorted(reached - known), max(0, min(MAX_IMPLIED, len(reached)) - len(known)))
            for tail in new:
                edges.add(head, implied, tail)
            deduced += [(head, implied, tail) for tail in (*known, *new)]
    return deduced

"""Graph search entropy (arXiv 2504.03635), from the maximal-entropy random walk on a graph."""

from collections.abc import Sequence

import numpy as np

from tarry.data.tasks.graph import Triple

MOST_ITERATIONS = 100_000


def search_entropy(triples: Sequence[Triple]) -> float:
    """entities × (log λ + the entropy of the relation that the walk takes next), in bits.

    Each edge can also be walked backwards, under a relation of its own. Parallel edges count apart.
    """
    heads, relations, tails = np.array(triples).T
    entities, starts = np.unique(np.concatenate([heads, tails]), return_inverse=True)
    ends, labels = np.roll(starts, len(heads)), np.concatenate([2 * relations, 2 * relations + 1])

    vector = np.full(len(entities), len(entities) ** -0.5)  # ψ
    for _ in range(MOST_ITERATIONS):  # on A + I, since A alone oscillates on a bipartite graph
        grown = vector + np.bincount(starts, vector[ends])
        vector, before = grown / np.linalg.norm(grown), vector
        if np.abs(vector - before).max() < 1e-12:
            break
    eigenvalue = vector[starts] @ vector[ends]

    # The walk's chance of being on an edge is ψ[start] ψ[end] / λ, and of being at an entity ψ².
    exits = np.unique(starts * (labels.max() + 1) + labels, return_inverse=True)[1]
    by_exit = np.bincount(exits, vector[starts] * vector[ends] / eigenvalue)
    return float(len(entities) * (np.log2(eigenvalue) + _bits(by_exit) - _bits(vector**2)))


def _bits(chances: np.ndarray) -> float:
    positive = chances[chances > 0]
    return float(-positive @ np.log2(positive))

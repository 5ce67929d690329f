"""Graph search entropy (arXiv 2504.03635), from the maximal-entropy random walk on a graph."""

from collections.abc import Sequence

import numpy as np

from tarry.data.tasks.graph import Triple

MAX_ITERATIONS = 100_000


def search_entropy(triples: Sequence[Triple]) -> float:
    """Returns entities × (log λ + the entropy of the relation that the walk takes next), in bits.

    Each edge can also be walked backwards, under a separate relation. Parallel edges count separately.
    """
    heads, relations, tails = np.array(triples).T
    entities, starts = np.unique(np.concatenate([heads, tails]), return_inverse=True)
    ends, labels = np.roll(starts, len(heads)), np.concatenate([2 * relations, 2 * relations + 1])

    psi = np.full(len(entities), len(entities) ** -0.5)
    for _ in range(MAX_ITERATIONS):  # power iteration on A + I, since A alone oscillates on a bipartite graph
        product = psi + np.bincount(starts, psi[ends])
        psi, previous = product / np.linalg.norm(product), psi
        if np.abs(psi - previous).max() < 1e-12:
            break
    eigenvalue = psi[starts] @ psi[ends]

    # The walk is on an edge with probability ψ[start] ψ[end] / λ, and at an entity with probability ψ².
    exits = np.unique(starts * (labels.max() + 1) + labels, return_inverse=True)[1]
    exit_probabilities = np.bincount(exits, psi[starts] * psi[ends] / eigenvalue)
    return float(len(entities) * (np.log2(eigenvalue) + _entropy(exit_probabilities) - _entropy(psi**2)))


def _entropy(probabilities: np.ndarray) -> float:
    positive = probabilities[probabilities > 0]
    return float(-positive @ np.log2(positive))

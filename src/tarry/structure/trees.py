"""Unlabelled trees: constituents as sets of spans, and dependencies as each word's head. They are read from scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Spans = set[tuple[int, int]]  # a tree, as the start and the end of each constituent of two or more words
ROOT = -1  # the head of a word that has none
ROOT_PRICE = 1e6  # It is more than any tree's cost, so the best tree has a single root.


def split_at_gaps(scores: Sequence[float]) -> Spans:
    """A word's score is that of the gap before it. A span splits at its highest gap, the rightmost of equal ones."""
    spans, pending = set(), [(0, len(scores))]
    while pending:
        start, end = pending.pop()
        if end - start > 1:
            spans.add((start, end))
            split = max(range(end - 1, start, -1), key=scores.__getitem__)
            pending += [(start, split), (split, end)]
    return spans


def split_at_words(scores: Sequence[float]) -> Spans:
    """A span becomes (before, (word, after)) at its highest word, the first of equal ones.

    The word always joins what follows it, so even random scores give trees that lean to the right.
    """
    spans, pending = set(), [(0, len(scores))]
    while pending:
        start, end = pending.pop()
        if end - start > 1:
            split = max(range(start, end), key=scores.__getitem__)
            spans |= {(start, end), (split if split < end - 1 else start, end)}
            pending += [(start, split), (split + 1, end)]
    return spans


def left_lengths(spans: Spans, words: int) -> list[int]:
    """For each word, the length of the left child of the node whose right child starts there. The first has 0.

    A node with more than two children counts as joining them from left to right.
    """
    lengths = list(range(words))
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):  # A smaller span overrides a larger.
        lengths[start + 1 : end] = range(1, end - start)
    return lengths


def best_arborescence(scores: NDArray[np.floating]) -> list[int]:
    """The heads of the single-rooted tree with the greatest sum of scores [dependent, head], by Chu-Liu/Edmonds.

    It contracts whole matrices, since a graph library that visits each edge takes seconds on a long sentence.
    """
    graph = np.pad(scores.astype(np.float64), (1, 0), constant_values=-ROOT_PRICE)  # Node 0 is above the root.
    contractions = []
    while True:
        np.fill_diagonal(graph, -np.inf)
        heads = np.append(0, graph[1:].argmax(1))
        if not len(cycle := _cycle(heads)):
            break
        others = np.setdiff1d(np.arange(len(graph)), cycle)
        entering = graph[np.ix_(cycle, others)] - graph[cycle, heads[cycle], None]
        leaving = graph[np.ix_(others, cycle)]
        contractions.append((heads, others, cycle[entering.argmax(0)], cycle[leaving.argmax(1)]))
        # The cycle becomes the last node.
        graph = np.block([[graph[np.ix_(others, others)], leaving.max(1)[:, None]], [entering.max(0), np.zeros(1)]])
    for expanded, others, entries, exits in reversed(contractions):
        *outer, cycles_head = heads
        expanded[others] = [exits[node] if head == len(others) else others[head] for node, head in enumerate(outer)]
        expanded[entries[cycles_head]] = others[cycles_head]
        heads = expanded
    return (heads[1:] - 1).tolist()


def _cycle(heads: NDArray[np.intp]) -> NDArray[np.intp]:
    """The nodes of one cycle, or none if every node leads to node 0."""
    ancestors = heads
    for _ in range(len(heads).bit_length()):
        ancestors = ancestors[ancestors]
    cycle = [ancestors.max()] if ancestors.any() else []
    while cycle and heads[cycle[-1]] != cycle[0]:
        cycle.append(heads[cycle[-1]])
    return np.array(cycle, np.intp)

"""Scores induced trees against true ones, beside trees that need no model. Scores run from 0 to 100.

F1 is over unlabelled spans of two or more words, without the whole sentence, so sentences of under three words are
left out. `f1` is the mean over sentences, as in the ON-LSTM paper, and `corpus_f1` pools all spans.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import Any

from tarry.checkpoint.model import AnyModel
from tarry.data.tasks.trees import TreeTask
from tarry.data.treebank import Sentence
from tarry.evaluation.induction import induce
from tarry.evaluation.results import Evaluation
from tarry.structure.trees import ROOT, Spans, split_at_gaps

SHORT_SENTENCE = 10  # words, as in WSJ10
Scores = dict[str, float | None]


def _balanced(start: int, end: int) -> Spans:
    middle = (start + end) // 2
    return {(start, end)} | _balanced(start, middle) | _balanced(middle, end) if end - start > 1 else set()


def _random_heads(words: int, random: Random) -> list[int]:
    """The words join in a random order, each below one that has joined before."""
    order, heads = random.sample(range(words), words), [ROOT] * words
    for count, word in enumerate(order[1:], 1):
        heads[word] = order[random.randrange(count)]
    return heads


Baselines = dict[str, Callable[[int, Random], Any]]  # Each makes a tree over a number of words.
CONSTITUENCY_BASELINES: Baselines = {
    "left": lambda words, _: {(0, end) for end in range(2, words + 1)},
    "right": lambda words, _: {(start, words) for start in range(words - 1)},
    "balanced": lambda words, _: _balanced(0, words),
    "random": lambda words, random: split_at_gaps([random.random() for _ in range(words)]),
}
DEPENDENCY_BASELINES: Baselines = {
    "previous-word": lambda words, _: [ROOT, *range(words - 1)],
    "next-word": lambda words, _: [*range(1, words), ROOT],
    "random": _random_heads,
}


def span_scores(trees: Sequence[Spans], sentences: Sequence[Sentence]) -> Scores:
    counts = []  # for each sentence: its words, twice the shared spans, and all spans
    for spans, (words, true_spans, _) in zip(trees, sentences, strict=True):
        found, true = ((x or set()) - {(0, len(words))} for x in (spans, true_spans))
        if len(words) > 2:
            counts.append((len(words), 2 * len(found & true), len(found) + len(true)))

    def mean_f1(longest: float) -> float | None:
        scores = [100 * shared / total for words, shared, total in counts if words <= longest]
        return fmean(scores) if scores else None

    corpus_f1 = 100 * sum(x[1] for x in counts) / sum(x[2] for x in counts) if counts else None
    return {"f1": mean_f1(float("inf")), "corpus_f1": corpus_f1, "short_f1": mean_f1(SHORT_SENTENCE)}


def attachment_scores(trees: Sequence[list[int]], sentences: Sequence[Sentence]) -> Scores:
    """The share of all words with the true head. Undirected, a true dependent counts too."""
    directed, undirected = [], []
    for heads, sentence in zip(trees, sentences, strict=True):
        true = sentence.heads or []
        for word, head in enumerate(heads):
            directed.append(head == true[word])
            undirected.append(head == true[word] or (head != ROOT and true[head] == word))
    return {"attachment": 100 * fmean(directed), "undirected_attachment": 100 * fmean(undirected)}


def with_tree_scores(result: Evaluation, model: AnyModel, sentences: Sequence[Sentence], seed: int = 0) -> Evaluation:
    """The sentences must have the kind of tree that the model induces."""
    has_spans = sentences[0].spans is not None
    score: Any = span_scores if has_spans else attachment_scores
    readouts = {name: score(trees, sentences) for name, trees in induce(model, [x.words for x in sentences]).items()}
    random = Random(seed)
    baselines = {
        name: score([make(len(sentence.words), random) for sentence in sentences], sentences)
        for name, make in (CONSTITUENCY_BASELINES if has_spans else DEPENDENCY_BASELINES).items()
    }
    default = next(iter(readouts.values()))
    headline = {name: default[name] for name in ("f1", "attachment", "undirected_attachment") if name in default}
    parsing = {"sentences": len(sentences), "readouts": readouts, "baselines": baselines}
    return replace(result, parsing=parsing, **headline)


def first_sentences(sentences: Iterable[Sentence], words: int | None) -> Iterator[Sentence]:
    for sentence in sentences:
        yield sentence
        if words is not None and (words := words - len(sentence.words)) <= 0:
            return


def task_sentences(task: TreeTask) -> list[Sentence]:
    """The sequences of the test examples at the task's own levels."""
    examples = (example for level in task.levels for example in task.held_out(level, "test", task.examples))
    return [Sentence(list(text), task.spans(text)) for example in examples for text in task.sequences(example.prompt)]

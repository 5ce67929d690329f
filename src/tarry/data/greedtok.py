"""Training GreedTok: "A Partition Cover Approach to Tokenization" (arXiv 2501.06246).

Given words W with counts n_W, and all 256 bytes as tokens, it chooses further tokens to

    minimise  Σ_W n_W · pieces(W),   where  pieces(W) = len(W) - (gaps between bytes of W that lie inside a token).

That is NP-hard, so each round greedily takes the substring s with the highest score, and applies it to every word:

    score(s)   = Σ_W n_W · gain(s, W)
    gain(s, W) = the boundaries inside the valid, non-overlapping matches of s in W

Boundaries and valid matches are defined with the encoder, in checkpoint/greedtok.py.
"""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tarry.checkpoint.greedtok import MAX_TOKEN_LENGTH, initial_boundaries, merge_if_valid

MAX_WORD_LENGTH = 64  # A longer word is counted in parts, since scoring each candidate searches the whole word.
# These two limits bound memory on any corpus. The rarest words are left out first.
MAX_CHARACTERS = 1 << 23  # in the distinct words that are counted
MAX_MATCHES = 1 << 22  # pairs of a candidate and a word that contains it


def count_words(texts: Iterable[Iterable[str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    characters = 0
    for words in texts:
        text_counts = Counter(
            word[start : start + MAX_WORD_LENGTH] for word in words for start in range(0, len(word), MAX_WORD_LENGTH)
        )
        characters += sum(len(word) for word in text_counts if word not in counts)
        counts.update(text_counts)
        if characters > MAX_CHARACTERS:
            counts = Counter(dict(counts.most_common(len(counts) // 2)))
            characters = sum(map(len, counts))
    return counts


def ranked_tokens(counts: Mapping[bytes, int]) -> Iterator[tuple[bytes, int]]:
    """Yields each chosen token with its score, until every score is zero. Ties go to the smaller bytes.

    A score never rises, so only the top of the heap has to be scored again (lazy greedy evaluation).
    """
    words_with = _words_by_candidate(counts)
    boundaries = {word: initial_boundaries(len(word)) for word in counts}
    heap = []  # (-score, token, the round in which it was scored)
    for token, words in words_with.items():
        score = (len(token) - 1) * sum(counts[word] * word.count(token) for word in words)
        heap.append((-score, token, 0))
    heapq.heapify(heap)
    current_round = 0
    while heap:
        negative_score, token, scored_round = heapq.heappop(heap)
        if scored_round == current_round:
            for word in words_with.pop(token):
                for start in _valid_matches(token, word, boundaries[word]):
                    merge_if_valid(boundaries[word], start, start + len(token))
            current_round += 1
            yield token, -negative_score
        elif gains := {word: gain for word in words_with[token] if (gain := _gain(token, word, boundaries[word]))}:
            words_with[token] = list(gains)  # a gain of zero stays zero
            score = sum(counts[word] * gain for word, gain in gains.items())
            heapq.heappush(heap, (-score, token, current_round))


def _words_by_candidate(counts: Mapping[bytes, int]) -> dict[bytes, list[bytes]]:
    words_with, matches = defaultdict(list), 0
    for word in sorted(counts, key=lambda word: (-counts[word], zlib.crc32(word), word)):
        sizes = range(2, min(len(word), MAX_TOKEN_LENGTH) + 1)
        candidates = {word[start : start + size] for size in sizes for start in range(len(word) - size + 1)}
        matches += len(candidates)
        if matches > MAX_MATCHES:
            break
        for candidate in candidates:
            words_with[candidate].append(word)
    return words_with


def _valid_matches(token: bytes, word: bytes, boundaries: bytearray) -> Iterator[int]:
    """Yields the start of each valid match, from left to right and without overlap."""
    start = word.find(token)
    while start >= 0:
        is_valid = boundaries[start] and boundaries[start + len(token)]
        if is_valid:
            yield start
        start = word.find(token, start + (len(token) if is_valid else 1))


def _gain(token: bytes, word: bytes, boundaries: bytearray) -> int:
    return sum(boundaries.count(1, start + 1, start + len(token)) for start in _valid_matches(token, word, boundaries))

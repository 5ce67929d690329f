"""Training GreedTok (arXiv 2501.06246): again and again, take the token that covers the most gaps between bytes."""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from tarry.checkpoint.greedtok import LONGEST_TOKEN, all_cut, lay

LONGEST_WORD = 64  # a longer one is counted in parts, since each candidate in it searches all of it
# These bound memory on any corpus. The rarest words are left out first.
MOST_CHARACTERS = 1 << 23  # of the distinct words that are being counted
MOST_MATCHES = 1 << 22  # of candidates in the words that are trained on


def count_words(texts: Iterable[Iterable[str]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    size = 0
    for words in texts:
        own = Counter(word[at : at + LONGEST_WORD] for word in words for at in range(0, len(word), LONGEST_WORD))
        size += sum(len(word) for word in own if word not in counts)
        counts.update(own)
        if size > MOST_CHARACTERS:
            counts = Counter(dict(counts.most_common(len(counts) // 2)))
            size = sum(map(len, counts))
    return counts


def ranked_tokens(counts: Mapping[bytes, int]) -> Iterator[tuple[bytes, int]]:
    """Each token, with the pieces that it saves on these words. It ends when none would save any.

    No score ever rises, so only the heap's top needs scoring again. Ties go to the smaller bytes.
    """
    holders = _words_by_candidate(counts)
    cuts = {word: all_cut(len(word)) for word in counts}
    heap = [
        (-(len(token) - 1) * sum(counts[word] * word.count(token) for word in words), token, 0)
        for token, words in holders.items()
    ]
    heapq.heapify(heap)
    taken = 0
    while heap:
        negated, token, scored_after = heapq.heappop(heap)
        if scored_after == taken:
            for word in holders.pop(token):
                for start in _fitting(token, word, cuts[word]):
                    lay(cuts[word], start, start + len(token))
            taken += 1
            yield token, -negated
        elif gains := {word: gain for word in holders[token] if (gain := _gain(token, word, cuts[word]))}:
            holders[token] = list(gains)  # a token that no longer fits a word never will again
            heapq.heappush(heap, (-sum(counts[word] * gain for word, gain in gains.items()), token, taken))


def _words_by_candidate(counts: Mapping[bytes, int]) -> dict[bytes, list[bytes]]:
    holders, matches = defaultdict(list), 0
    for word in sorted(counts, key=lambda word: (-counts[word], zlib.crc32(word), word)):
        sizes = range(2, min(len(word), LONGEST_TOKEN) + 1)
        candidates = {word[start : start + size] for size in sizes for start in range(len(word) - size + 1)}
        if (matches := matches + len(candidates)) > MOST_MATCHES:
            break
        for candidate in candidates:
            holders[candidate].append(word)
    return holders


def _fitting(token: bytes, word: bytes, cut: bytearray) -> Iterator[int]:
    """Where the token could be laid, from left to right, without overlap."""
    start = word.find(token)
    while start >= 0:
        fits = cut[start] and cut[start + len(token)]
        if fits:
            yield start
        start = word.find(token, start + (len(token) if fits else 1))


def _gain(token: bytes, word: bytes, cut: bytearray) -> int:
    return sum(cut.count(1, start + 1, start + len(token)) for start in _fitting(token, word, cut))

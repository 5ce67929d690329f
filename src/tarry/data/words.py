"""Words and sentences as the Penn Treebank has them. Python and the tokenizers library both read these patterns."""

import re

UNKNOWN = "<unk>"
NUMBER = r"\b\d+(?:[.,:/]\d+)*\b"
WORD = rf"{UNKNOWN}|{NUMBER}|n['’]t\b|['’](?:s|re|ve|ll|d|m)\b|\w+(?=n['’]t\b)|\w+(?:\.\w+)*|[%&]"
# A stop ends a sentence if it stands alone or follows three small letters, and no small letter or digit comes next.
SENTENCE_END = r"(?:(?<=\s)|(?<=[a-z]{3}))[.!?]+[\"”’')]*[ \t]+(?=[^\sa-z0-9])"


def is_punctuation(word: str) -> bool:
    return re.search(r"[\w%&]", word) is None


def split_sentences(text: str) -> list[list[str]]:
    """The words and punctuation marks of each sentence. A line break ends one too."""
    lines = re.sub(SENTENCE_END, "\\g<0>\n", text).splitlines()
    return [words for line in lines if (words := re.findall(rf"{WORD}|\S", line, re.IGNORECASE))]

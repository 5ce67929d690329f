"""Four kinds of token, by their spelling. The word list is English."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from tarry.checkpoint.tokenizer import Tokenizer

CATEGORIES = ("structural", "functional", "numeric", "semantic")
PRECEDENCE = ("numeric", "semantic", "functional", "structural")  # for a token that has several

_CLOSED_CLASSES = {
    "articles": "a an the this that these those some any each every no",
    "pronouns": "i me my mine you your yours he him his she her hers it its we us our ours they them their theirs "
    "who whom whose which what myself yourself himself herself itself ourselves themselves",
    "prepositions": "about above across after against along among around at before behind below between beyond by "
    "down during for from in into near of off on onto out over since through to toward towards under until up upon "
    "with within without",
    "conjunctions": "and but or nor so yet although as because if than though unless when where whether while not",
    "auxiliaries": "am is are was were be been being do does did have has had can could may might must shall should "
    "will would",
}
FUNCTION_WORDS = frozenset(word for words in _CLOSED_CLASSES.values() for word in words.split())


def categorise(ids: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """Indices into CATEGORIES. A token that is part of a word, or of a character, is what the whole is."""
    spelt, by_byte = [tokenizer.token_bytes(token) or b"\n" for token in ids], list[str]()
    for run in re.findall(r"[^\W\d_]+|.", b"".join(spelt).decode(errors="surrogateescape"), re.DOTALL):
        by_byte += [_category(run)] * len(run.encode(errors="surrogateescape"))
    spans = pairwise(accumulate(map(len, spelt), initial=0))
    return [CATEGORIES.index(min(by_byte[start:end], key=PRECEDENCE.index)) for start, end in spans]


def _category(run: str) -> str:
    if not run.isalpha():
        return "numeric" if run.isdigit() else "structural"
    return "functional" if run.lower() in FUNCTION_WORDS else "semantic"

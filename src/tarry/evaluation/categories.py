"""Four kinds of token, by their spelling. The word list is English."""

from collections.abc import Sequence

from tarry.checkpoint.tokenizer import Tokenizer

CATEGORIES = ("structural", "functional", "numeric", "semantic")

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
    """Indices into CATEGORIES. A piece of a longer word is never functional, which takes its neighbours to tell."""
    # Part of a character counts as a letter.
    texts = [tokenizer.token_bytes(token).decode(errors="replace").replace("\ufffd", "x") for token in ids]
    return [CATEGORIES.index(_category(*near)) for near in zip(["", *texts], texts, [*texts[1:], ""], strict=False)]


def _category(before: str, text: str, after: str) -> str:
    if any(map(str.isdigit, text)):
        return "numeric"
    if not any(map(str.isalpha, text)):
        return "structural"
    joined = (before[-1:].isalpha() and text[0].isalpha()) or (text[-1].isalpha() and after[:1].isalpha())
    return "functional" if text.strip().lower() in FUNCTION_WORDS and not joined else "semantic"

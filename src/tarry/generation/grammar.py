"""Holds a sequence to a JSON schema or to tool calls. llguidance says which tokens may come next."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tarry import limits
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.errors import TarryError
from tarry.generation.sampling import Vector
from tarry.generation.tools import Tools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# With free white space, a small model can write it until it runs out of tokens.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPECIAL = b"\xff"  # llguidance's mark for a token that is no text


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher, spelt: Mapping[int, bytes]) -> None:
        self._matcher = matcher
        self.spelt = spelt  # the special tokens that are part of a tool call, which count as the text that they spell

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self.spelt)

    def mask(self, logits: Vector) -> Vector:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        _check(self._matcher)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()


def compile_grammar(tokenizer: Tokenizer, schema: Mapping[str, Any] | None, tools: Tools) -> Grammar | None:
    """Returns None if any text will do."""
    if schema is None and not tools.schemas:
        return None
    from llguidance import LLMatcher, LLParserLimits

    rules = _tool_rules(tools, schema) if tools.schemas else [f"start: {_json(schema or {})}"]
    written = "".join(filter(None, tools.format)) if tools.schemas else ""
    added = tokenizer.backend.get_added_tokens_decoder()
    spelt = {id_: token.content.encode() for id_, token in added.items() if token.special and token.content in written}
    vocabulary = _vocabulary(tokenizer, frozenset(spelt.items()))
    matcher = LLMatcher(vocabulary, "\n".join(rules), log_level=0, limits=LLParserLimits(verbose_errors=False))
    _check(matcher)
    return Grammar(matcher, spelt)


def _tool_rules(tools: Tools, schema: Mapping[str, Any] | None) -> list[str]:
    form, text = tools.format, json.dumps
    more = f"({text(form.separator)} call)*" if tools.allows_several and form.separator else ""
    arguments = [_json({"type": "object", **each}) for each in tools.schemas.values()]

    def any_call(before: str) -> str:
        pairs = zip(tools.schemas, arguments, strict=True)
        return "(" + " | ".join(f"{text(before + name + form.middle)} {each}" for name, each in pairs) + ")"

    rest, rules = f"{more} {text(form.closing) if form.closing else ''}", [f"call: {any_call('')}"] if more else []
    if tools.is_required or schema is not None:
        answer = "" if tools.is_required else f" | {_json(schema or {})}"
        return [f"start: {any_call(form.opening)} {rest}{answer}", *rules]
    rules.append(r"TEXT: /(.|\n)*/")
    if form.is_tagged:
        start = f"start: TEXT | triggered {any_call(form.opening.removeprefix(form.trigger))} {rest}"
        return [start, f"triggered[lazy]: TEXT {text(form.trigger)}", *rules]
    no_call = f"NO_CALL: TEXT & ~(({' | '.join(map(text, tools.call_prefixes))}) TEXT)"
    return [f"start: NO_CALL | {any_call(form.opening)} {rest}", no_call, *rules]


def _json(schema: Mapping[str, Any]) -> str:
    if limits.nests_too_deeply(dict(schema)):
        raise TarryError(f"the JSON schema is refused, since {limits.TOO_DEEP}")
    try:
        text = json.dumps({**schema, "x-guidance": JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise TarryError(f"the JSON schema is not JSON ({error}); fix it") from None
    if len(text) > limits.SCHEMA_CHARACTERS:
        raise TarryError(f"the JSON schema has over {limits.SCHEMA_CHARACTERS:,} characters; shorten it")
    return f"%json {text}"


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().splitlines()[0][:200]
        raise TarryError(f"the JSON schema cannot be enforced ({cause}); simplify it")


@lru_cache(maxsize=8)
def _vocabulary(tokenizer: Tokenizer, spelt: frozenset[tuple[int, bytes]]) -> LLTokenizer:
    """It has the detokenizer's bytes, so the grammar sees exactly the text that the caller gets."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not tokenizer.stop_ids:
        raise TarryError("a grammar needs an end token, and this tokenizer has none; use another model")
    tokens, stop_ids = [*map(tokenizer.token_bytes, range(tokenizer.vocab_size))], sorted(tokenizer.stop_ids)
    for token, content in [*spelt, *((token, b"") for token in stop_ids)]:
        tokens[token] = content
    tokens = [content or SPECIAL + f"<{token}>".encode() for token, content in enumerate(tokens)]
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens, stop_ids[0])), eos_token=stop_ids)


class _Tokens:
    """A tokenizer, as llguidance's wrapper expects one."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], eos_token_id: int) -> None:
        self.tokens, self.eos_token_id = tokens, eos_token_id
        self._ids, self._longest = {content: token for token, content in enumerate(tokens)}, max(map(len, tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Splits text that the grammar forces into the longest tokens. `Tokenizer.encode` could add a space to it."""
        ids = []
        while size := next((n for n in range(min(len(text), self._longest), 0, -1) if text[:n] in self._ids), 0):
            ids.append(self._ids[text[:size]])
            text = text[size:]
        return ids

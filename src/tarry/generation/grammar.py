"""Holds an answer to a JSON schema or to tool calls. llguidance says which tokens may come next.

Reasoning is free text, and so is an answer under `auto` until it begins a call. No grammar runs meanwhile.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.engine.options import Sampling
from tarry.engine.sampling import Vector
from tarry.errors import TarryError
from tarry.generation.answer import AnswerFormat, Layout
from tarry.generation.schemas import ArgumentRules, json_rule, prepared
from tarry.generation.tools import SPACE, Syntax, Tools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

SPECIAL = b"\xff"  # llguidance's mark for a token that is no text
NO_FORCING = '%llguidance {"no_forcing": true}'  # Where only one text may follow, the model still chooses its tokens.
MOST_STARTS = 32  # If more tokens than this are allowed, they are not all starts of one.
LEADING_SPACE = r"/[ \n]{1,3}/"


class Grammars:
    """The compiled grammars of one request. An answer may follow any of several, until its text decides."""

    def __init__(self, form: AnswerFormat, sampling: Sampling) -> None:
        self.form, tools, template = form, form.tools, form.template
        self.vocabulary = _vocabulary(form.tokenizer, frozenset(form.spelt.items()), form.stop_ids)
        space = f"{LEADING_SPACE}? " if template and (template.reasons or form.space) else ""
        self.calls = {syntax: self._compile_calls(tools, syntax, space) for syntax in tools.syntaxes} if tools else {}
        is_required = bool(tools and tools.is_required)
        self.answers = list(self.calls.values()) if is_required or sampling.json_schema is not None else []
        if sampling.json_schema is not None and not is_required:
            value = json_rule(prepared(sampling.json_schema, sampling.strict_schema), sampling.strict_schema)
            self.answers.append(self._compile("the JSON schema", f"start: {space}{value}"))
        self.thoughts = []
        if self.answers and template and template.reasons:
            opening = json.dumps(template.thought_tags.opening)
            self.thoughts = [self._compile("a thought", f"start: {space}{opening} /(?s:.*)/")]

    def _compile_calls(self, tools: Tools, syntax: Syntax, space: str) -> LLMatcher:
        arguments = {name: _arguments(index, tools.functions[name]) for index, name in enumerate(tools.functions)}
        rules = [rule for each in arguments.values() for rule in each.rules]

        def any_call(before: str) -> str:
            heads = {name: _regex(before + name.replace(".", r"\.") + syntax.middle) for name in arguments}
            return "(" + " | ".join(f"{heads[name]} {each.start}" for name, each in arguments.items()) + ")"

        more = f"{any_call(syntax.separator)}*" if tools.allows_several and syntax.separator else ""
        # If only a further call could follow white space, a model that ends a line would have to call again.
        closing = syntax.closing + SPACE * bool(more)
        start = f"start: {space}{any_call(syntax.opening)} {more} {_regex(closing) if closing else ''}"
        try:
            return self._compile("the tools' parameters", start, *rules)
        except TarryError:
            for name, each in arguments.items():  # This names the tool that is at fault.
                self._compile(f"the parameters of the tool {name}", f"start: {each.start}", *each.rules)
            raise

    def _compile(self, subject: str, *rules: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(
            self.vocabulary, "\n".join([NO_FORCING, *rules]), log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        _check(matcher, subject)
        return matcher


class Constraint:
    """One sequence's place in its request's grammars."""

    def __init__(self, grammars: Grammars, lead: str) -> None:
        self._grammars, self._written, self._layout = grammars, b"", Layout()
        self._stage, self._matchers = "", list["LLMatcher"]()  # There are no matchers while the text is free.
        self._allowed: NDArray[np.bool_] | None = None
        self.fits_lead = self._move_to(lead.encode(), None)

    @property
    def is_complete(self) -> bool:
        return bool(self._matchers) and all(matcher.is_stopped() for matcher in self._matchers)

    def copy(self) -> Constraint:
        clone = copy.copy(self)
        clone._matchers = [matcher.deep_copy() for matcher in self._matchers]
        return clone

    @property
    def allowed(self) -> NDArray[np.bool_] | None:
        """Whether each token may come next. It is None while the text is free."""
        if self._allowed is None and self._matchers:
            bits = np.bitwise_or.reduce([np.frombuffer(each.compute_bitmask(), np.uint8) for each in self._matchers])
            for matcher in self._matchers:
                _check(matcher, "the JSON schema")
            self._allowed = np.unpackbits(bits, bitorder="little").view(bool)
        return self._allowed

    def mask(self, logits: Vector) -> Vector:
        return logits if self.allowed is None else np.where(self.allowed[: len(logits)], logits, -np.inf)

    def forced_token(self) -> int | None:
        """The longest allowed token, if each of the others is a start of it."""
        if self.allowed is None or not 0 < np.count_nonzero(self.allowed) <= MOST_STARTS:
            return None
        texts = {token: self._grammars.form.token_bytes(token) for token in np.flatnonzero(self.allowed).tolist()}
        longest = max(texts, key=lambda token: len(texts[token]))
        return longest if all(map(texts[longest].startswith, texts.values())) else None

    def take(self, token: int) -> bool:
        """Moves on, unless the token ends free text and goes on in a way that no grammar allows."""
        if token in self._grammars.form.stop_ids:
            return True
        return self._move_to(self._written + self._grammars.form.token_bytes(token), token)

    def _move_to(self, written: bytes, token: int | None) -> bool:
        """Within a stage, the matchers take the token. A new stage has its own, which take its text so far."""
        text = written.decode(errors="surrogateescape")
        layout = self._grammars.form.layout(text, self._layout)
        stage, start, grammars = self._stage_of(layout)
        if stage == self._stage:
            matchers = [matcher for matcher in self._matchers if token is None or matcher.try_consume_tokens([token])]
        else:
            tokens = self._grammars.vocabulary.tokenize_bytes(text[start:].encode(errors="surrogateescape"))
            copies = [matcher.deep_copy() for matcher in grammars]
            matchers = [copy for copy in copies if copy.try_consume_tokens(tokens) == len(tokens)]
        if grammars and not matchers:
            return False
        self._written, self._layout, self._stage, self._matchers = written, layout, stage, matchers
        self._allowed = None
        return True

    def _stage_of(self, layout: Layout) -> tuple[str, int, list[LLMatcher]]:
        """The stage's name, where its text starts, and the grammars of which that must fit one."""
        grammars, template = self._grammars, self._grammars.form.template
        if layout.call and layout.call.syntax:
            return "call", layout.call.position, [grammars.calls[layout.call.syntax]]
        if layout.is_thinking:
            return "thought", len(self._written), []
        if layout.thought and template:
            return "after thought", layout.thought.stop + len(template.thought_tags.closing), grammars.answers
        return "start", 0, grammars.answers + grammars.thoughts


def _arguments(index: int, function: Mapping[str, Any]) -> ArgumentRules:
    try:
        return ArgumentRules(f"tool{index}", function.get("parameters") or {}, function.get("strict") is True)
    except TarryError as error:
        raise TarryError(f"in the tool {function['name']}, {error}") from None


def _regex(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/"


def _check(matcher: LLMatcher, subject: str) -> None:
    if matcher.is_error():
        cause = matcher.get_error().strip().splitlines()[0][:200]
        raise TarryError(f"{subject} cannot be enforced ({cause}); simplify it")


@lru_cache(maxsize=8)
def _vocabulary(tokenizer: Tokenizer, spelt: frozenset[tuple[int, bytes]], stop: frozenset[int]) -> LLTokenizer:
    """It has the detokenizer's bytes, so the grammar sees exactly the text that the caller gets."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not stop:
        raise TarryError("a grammar needs an end token, and this tokenizer has none; use another model")
    tokens, stop_ids = [*map(tokenizer.token_bytes, range(tokenizer.vocab_size))], sorted(stop)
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

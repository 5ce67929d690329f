"""Reads what a model writes, as it grows: its reasoning, its text up to any stop string, and its tool calls."""

import codecs
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tarry.checkpoint.chat_template import PLACEHOLDER
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.conversation.calls import ToolCall
from tarry.conversation.encoding import space_before_answer
from tarry.conversation.template import Template
from tarry.engine.options import Sampling
from tarry.generation.tools import PYTHON_TAG, CallStart, Tools

FIRST_SURROGATE = 0xD800  # Decoded text has no surrogates, so they can stand for special tokens in it.


class Answer(NamedTuple):
    """Each part only grows, since it leaves out what may still turn out to be a tag or a stop string."""

    reasoning: str = ""
    text: str = ""  # all that follows the reasoning, with the calls as they were written
    content: str = ""  # the text before the first call
    calls: Sequence[ToolCall] = ()


class Layout(NamedTuple):
    """Where the parts of a turn's text are."""

    thought: slice | None = None
    body: int | None = 0  # None while the thought lasts, or while the text may still open one
    call: CallStart | None = None

    @property
    def is_thinking(self) -> bool:
        return self.thought is not None and self.body is None


class AnswerFormat:
    """How the answers to one request are laid out. Without a template, all of the text is content."""

    def __init__(self, tokenizer: Tokenizer, template: Template | None, sampling: Sampling) -> None:
        self.tokenizer, self.template, self.is_json = tokenizer, template, sampling.json_schema is not None
        tools = template and Tools(template, sampling)
        self.tools = tools if tools and tools.functions else None
        self.shown_tools = tools.shown if tools else []
        self.space = space_before_answer(tokenizer) if template else ""
        self.stop_ids = template.stop_ids if template else tokenizer.stop_ids

        added = tokenizer.backend.get_added_tokens_decoder()
        special = {id_: token.content for id_, token in added.items() if token.special and id_ not in self.stop_ids}
        tags = [*(template.thought_tags if template else ()), *((*self.tools.format, PYTHON_TAG) if self.tools else ())]
        # A special token decodes to no text, unless it is a tag of a thought or a call.
        self.spelt = {id_: name.encode() for id_, name in special.items() if any(name in tag for tag in tags if tag)}

        self.stop = () if self.is_json else sampling.stop  # A stop string would cut the JSON short.
        in_stops = [id_ for id_, name in special.items() if id_ not in self.spelt and any(name in x for x in self.stop)]
        self.stand_ins = {id_: chr(FIRST_SURROGATE + index) for index, id_ in enumerate(in_stops)}
        for stop in self.stop:
            tokenizer.check_text(stop)
            for id_, char in self.stand_ins.items():
                stop = stop.replace(special[id_], char)
            self.stop += () if stop in self.stop else (stop,)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) or self.spelt.get(token, b"")

    def end_of_thought(self) -> list[int]:
        assert self.template is not None
        return self.tokenizer.encode_continuation(self.template.thought(PLACEHOLDER).partition(PLACEHOLDER)[2])

    def layout(self, text: str, before: Layout, is_complete: bool = False) -> Layout:
        """`before` is the layout of a start of this text, which need not be searched again."""
        if self.template is None:
            return Layout()
        (opening, closing), start = self.template.thought_tags, _after_space(text, 0)
        thought, body = None, len(self.space) if text.startswith(self.space) else 0
        if not self.template.reasons:
            body = start if self.is_json else body
        elif text.startswith(opening, start):
            start += len(opening)
            if (end := text.find(closing, start)) < 0:
                return Layout(slice(start, len(text) - (not is_complete) * _begun(text, [closing])), None)
            thought, body = slice(start, end), _after_space(text, end + len(closing))
            if (tags := self.template.answer_tags) and text.startswith(tags.opening, body):
                body = _after_space(text, body + len(tags.opening))
            elif tags and not is_complete and tags.opening.startswith(text[body:]):
                body = len(text)
        elif text.startswith(closing, start):  # Some prompts turn thinking off with this tag alone.
            body = _after_space(text, start + len(closing))
        elif not is_complete and any(tag.startswith(text[start : start + len(tag)]) for tag in (opening, closing)):
            return Layout(None, None)
        elif self.is_json:
            body = start
        if not self.tools:
            return Layout(thought, body)
        if before.call and before.call.syntax:
            return Layout(thought, body, before.call)
        # The text may have ended within a character, whose bytes were then counted one by one.
        call = self.tools.call_start(text[body:], max(0, before.call.position - body - 4) if before.call else 0)
        return Layout(thought, body, call._replace(position=body + call.position))

    def read(self, text: str, layout: Layout, is_complete: bool) -> Answer:
        reasoning = text[layout.thought].strip() if layout.thought else ""
        if layout.body is None:
            return Answer(reasoning)
        body = content = text[layout.body :]
        syntax = layout.call and layout.call.syntax
        if layout.call and (syntax or not is_complete):
            content = text[layout.body : layout.call.position].rstrip()
        if layout.thought and self.template and (tags := self.template.answer_tags):
            content = content.rstrip().removesuffix(tags.closing)
            content = content[: len(content) - (not is_complete) * _begun(content, [tags.closing])].rstrip()
        if layout.call and syntax and self.tools:
            return Answer(reasoning, body, content, self.tools.read(text[layout.call.position :], syntax))
        return Answer(reasoning, content, content)


class AnswerReader:
    """Reads one sequence. Its `lead` is in the prompt, and so is no part of the answer."""

    def __init__(self, form: AnswerFormat, lead: str) -> None:
        self.answer, self.has_stopped = Answer(), False
        self._form, self._text, self._layout = form, lead, form.layout(lead, Layout())
        self._known = form.read(lead, form.layout(lead, Layout(), is_complete=True), is_complete=True)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")  # Bytes that form no character are dropped.
        self._without_stand_ins = dict.fromkeys(map(ord, form.stand_ins.values()))

    @property
    def is_thinking(self) -> bool:
        return self._layout.is_thinking

    @property
    def is_within_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def add(self, token: int) -> None:
        self._text += self._utf8.decode(self._form.token_bytes(token)) + self._form.stand_ins.get(token, "")
        self._read(is_complete=False)

    def finish(self) -> None:
        """Releases the text that was held back."""
        self._read(is_complete=True)

    def _read(self, is_complete: bool) -> None:
        layout, known, stops = self._form.layout(self._text, self._layout, is_complete), self._known, self._form.stop
        answer, self._layout = self._form.read(self._text, layout, is_complete), layout
        reasoning, text = answer.reasoning[len(known.reasoning) :], answer.text[len(known.text) :]
        content = answer.content[len(known.content) :]
        if stops and not (layout.call and layout.call.syntax):  # A stop string would cut a call short.
            found = [content.index(stop) for stop in stops if stop in content]
            text = content = content[: min(found, default=len(content) - (not is_complete) * _begun(content, stops))]
            self.has_stopped = bool(found)
        if table := self._without_stand_ins:
            reasoning, text, content = (each.translate(table) for each in (reasoning, text, content))
        self.answer = Answer(reasoning, text, content, answer.calls)


def _after_space(text: str, start: int) -> int:
    return len(text) - len(text[start:].lstrip())


def _begun(text: str, strings: Iterable[str]) -> int:
    """The length of the longest end of the text with which one of the strings begins."""
    longest = 0
    for string in strings:
        start = max(0, len(text) - len(string) + 1)
        while (start := text.find(string[0], start)) >= 0 and not string.startswith(text[start:]):
            start += 1
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest

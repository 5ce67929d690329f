"""Turning conversations into rows of ids, in which only the assistant's tokens are targets."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from tarry.checkpoint.chat_template import (
    GENERATION_END,
    GENERATION_START,
    GENERATION_TAG,
    PLACEHOLDER,
    check_variables,
    render,
    template_source,
)
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.conversations import Conversation
from tarry.data.reading import ReadingSettings
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Span = tuple[int, int]  # of characters
Example = tuple[NDArray[np.int64], NDArray[np.bool_]]  # ids, and whether each is scored


def tokenize_conversation(conversation: Conversation, tokenizer: Tokenizer) -> Example:
    """The ids are those of transformers' `apply_chat_template`. An answer includes the token that ends its turn."""
    text, spans, needs_ending = _render_with_spans(conversation, tokenizer)
    ids, offsets = tokenizer.encode_with_offsets(text)
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    ends = np.maximum(ends, starts + 1)  # Some tokenizers trim a space's offsets to nothing.
    scored = np.zeros(len(ids), bool)
    for start, end in spans:
        scored |= (starts < end) & (ends > start)
        after = int((starts < end).sum())
        if needs_ending and not (end > start and ids[after - 1] in tokenizer.stop_ids):
            scored[after : _end_of_turn(ids, after, tokenizer)] = True
    return np.array(ids, np.int64), scored


def _end_of_turn(ids: list[int], start: int, tokenizer: Tokenizer) -> int:
    """The index after the special token that follows any white space from `start` on; or `start`, if none does."""
    for index in range(start, len(ids)):
        if not (content := tokenizer.token_bytes(ids[index])) or ids[index] in tokenizer.stop_ids:
            return index + 1
        if content.strip():
            break
    return start


def _render_with_spans(conversation: Conversation, tokenizer: Tokenizer) -> tuple[str, list[Span], bool]:
    """Returns the text, where its answers are, and whether those stop short of the tokens that end them."""
    messages, variables = conversation.messages, conversation.variables
    answers = [i for i, turn in enumerate(messages) if turn["role"] == "assistant" and i not in conversation.unscored]
    if not conversation.has_template:
        edges = np.cumsum([0, *(len(message["content"]) for message in messages)]).tolist()
        return "".join(message["content"] for message in messages), [(edges[i], edges[i + 1]) for i in answers], False

    check_variables(variables)
    text = render(tokenizer, messages, **variables)
    _check_all_is_rendered(conversation, tokenizer, text)
    if GENERATION_TAG.search(template_source(tokenizer, "tools" in variables)) and not conversation.unscored:
        marked = render(tokenizer, messages, marks_generation=True, **variables)
        marks = re.finditer(f"[{GENERATION_START}{GENERATION_END}]", marked)
        edges = [mark.start() - earlier for earlier, mark in enumerate(marks)]
        return text, list(zip(edges[::2], edges[1::2], strict=False)), False

    # An answer is what changes when a placeholder takes its place, whatever the template makes of its content.
    spans = []
    for index in answers:
        emptied = [*messages[:index], {"role": "assistant", "content": PLACEHOLDER}, *messages[index + 1 :]]
        before, found, after = render(tokenizer, emptied, **variables).partition(PLACEHOLDER)
        if found:
            start = _common_length(before, text)
            spans.append((start, len(text) - _common_length(after[::-1], text[start:][::-1])))
    return text, spans, True


def _check_all_is_rendered(conversation: Conversation, tokenizer: Tokenizer, text: str) -> None:
    """A template that knows no tools would leave a call as an empty answer."""
    messages, variables = conversation.messages, conversation.variables
    ignored: list[str] = [
        name
        for name in ("tools", "documents")
        if name in variables and name not in template_source(tokenizer, "tools" in variables)
    ]
    if any(message.get("tool_calls") for message in messages):
        without_calls = [{key: x for key, x in message.items() if key != "tool_calls"} for message in messages]
        ignored += ["tool_calls"] * (render(tokenizer, without_calls, **variables) == text)
    if ignored:
        raise TarryError(f"the chat template ignores its {ignored[0]}; remove those, or set chat_template to another")


def _common_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071


class ConversationTokenizer:
    """Fits conversations into rows of up to `length` ids, and keeps count of those that it cannot use whole."""

    def __init__(self, tokenizer: Tokenizer, length: int, settings: ReadingSettings, length_setting: str) -> None:
        self._tokenizer, self._length, self._settings = tokenizer, length, settings
        self._length_setting = length_setting  # the name by which the user raises `length`
        self._read = self._longest = 0
        self._counts, self._first_places = Counter[str](), dict[str, str]()

    def __call__(self, conversation: Conversation) -> Iterator[Example]:
        """Yields the conversation, unless it is left out."""
        self._read += 1
        if conversation.is_undesirable:
            self._count("have the label false, and were left out", conversation)
            return
        if conversation.has_template:
            template_source(self._tokenizer)  # A model's lack of a template is no fault of this record.
        try:
            ids, scored = tokenize_conversation(conversation, self._tokenizer)
        except TarryError as error:
            raise TarryError(f"{conversation.place}: {error}") from error
        if self._settings.scored_turns == "all":
            scored[:] = True
        scored[:1] = False  # Nothing predicts the first token.
        if not scored.any():
            self._count("have no answer to score, and were left out", conversation)
            return
        needed = 1 + int(np.flatnonzero(scored)[-1])  # Later tokens can change no score.
        if needed > self._length:
            self._longest = max(self._longest, needed)
            is_cut = self._settings.too_long == "cut" and scored[: self._length].any()
            self._count(f"are too long, and {'lost their end' if is_cut else 'were left out'}", conversation)
            if not is_cut:
                return
        end = 1 + np.flatnonzero(scored[: self._length])[-1]
        yield ids[:end], scored[:end]

    def report(self, has_rows: bool) -> None:
        """Warns of the conversations that were left out or cut. It raises if that leaves nothing."""
        for problem, count in self._counts.items():
            message = f"{count} of {self._read} conversations {problem} (the first: {self._first_places[problem]})"
            if "too long" in problem:
                other = ", or set too_long=cut" if self._settings.too_long == "skip" else ""
                message += f"; the longest has {self._longest} tokens: raise {self._length_setting}{other}"
            elif "no answer" in problem:
                message += "; add the assistant's turn, or set scored_turns=all"
            if not has_rows:
                raise TarryError(message)
            logger.warning("%s", message)

    def _count(self, problem: str, conversation: Conversation) -> None:
        self._counts[problem] += 1
        self._first_places.setdefault(problem, conversation.place)

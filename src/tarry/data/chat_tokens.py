"""Turning conversations into rows of ids, in which only the assistant's tokens are targets."""

import logging
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.conversation.encoding import ConversationEncoder
from tarry.conversation.template import template_of
from tarry.data.conversations import Conversation
from tarry.data.reading import ReadingSettings
from tarry.errors import TarryError

logger = logging.getLogger(__name__)

Example = tuple[NDArray[np.int64], NDArray[np.bool_]]  # ids, and whether each is scored


def answer_examples(conversation: Conversation, tokenizer: Tokenizer) -> list[Example]:
    """Each answer follows the very prompt that generation would give it, and is scored up to its end token.

    Answers share a row for as long as each prompt starts with the row so far. It does not if the template rewrites
    earlier turns, as Qwen3's drops their reasoning.
    """
    if not conversation.has_template:
        return [_joined_segments(conversation, tokenizer)]
    switch, variables = template_of(tokenizer).thinking_switch, conversation.variables
    if switch and any("reasoning_content" in message for message in conversation.messages):
        variables = {switch: True} | variables  # A prompt that turns thinking off would leave no room for it.
    encoder, rows = ConversationEncoder(tokenizer, conversation.messages, variables), []
    ids, scored = list[int](), list[bool]()
    for index, message in enumerate(conversation.messages):
        if (
            message["role"] != "assistant" or index in conversation.unscored or not index
        ):  # No prompt asks for a greeting.
            continue
        if any(isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls", ())):
            raise TarryError("the arguments of a call are no JSON object; mend them, or give that message the weight 0")
        prompt, answer = encoder.answer(index)
        if prompt[: len(ids)] != ids:
            rows.append((ids, scored))
            scored = []
        ids, scored = prompt + answer, scored + [False] * (len(prompt) - len(scored)) + [True] * len(answer)
    return [(np.array(ids, np.int64), np.array(scored, bool)) for ids, scored in [*rows, (ids, scored)]]


def conversation_ids(conversation: Conversation, tokenizer: Tokenizer) -> list[int]:
    """All of a conversation in one row, as its template writes it."""
    if not conversation.has_template:
        return _joined_segments(conversation, tokenizer)[0].tolist()
    return ConversationEncoder(tokenizer, conversation.messages, conversation.variables).whole()


def _joined_segments(conversation: Conversation, tokenizer: Tokenizer) -> Example:
    texts = [message["content"] for message in conversation.messages]
    ids, offsets = tokenizer.encode_with_offsets("".join(texts))
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    ends = np.maximum(ends, starts + 1)  # Some tokenizers trim a space's offsets to nothing.
    scored = np.zeros(len(ids), bool)
    for message, end in zip(conversation.messages, accumulate(map(len, texts)), strict=True):
        if message["role"] == "assistant":
            scored |= (starts < end) & (ends > end - len(message["content"]))
    return np.array(ids, np.int64), scored


class ConversationTokenizer:
    """Fits conversations into rows of up to `length` ids, and keeps count of those that it cannot use whole."""

    def __init__(self, tokenizer: Tokenizer, length: int, settings: ReadingSettings, length_setting: str) -> None:
        self._tokenizer, self._length, self._settings = tokenizer, length, settings
        self._length_setting = length_setting  # the name by which the user raises `length`
        self._read = self._longest = 0
        self._counts, self._first_places = Counter[str](), dict[str, str]()

    def __call__(self, conversation: Conversation) -> Iterator[Example]:
        """Yields the conversation's rows, unless it is left out."""
        self._read += 1
        if conversation.is_undesirable:
            self._count("have the label false, and were left out", conversation)
            return
        if not (examples := self._examples(conversation)):
            self._count("have no answer to score, and were left out", conversation)
            return
        if (needed := max(len(ids) for ids, _ in examples)) > self._length:
            self._longest = max(self._longest, needed)
            cut = [_trimmed(ids[: self._length], scored[: self._length]) for ids, scored in examples]
            examples = [each for each in cut if len(each[0])] if self._settings.too_long == "cut" else []
            self._count(f"are too long, and {'lost their end' if examples else 'were left out'}", conversation)
        yield from examples

    def _examples(self, conversation: Conversation) -> list[Example]:
        if conversation.has_template:
            template_of(self._tokenizer)  # A model's lack of a template is no fault of this record.
        try:
            if self._settings.scored_turns == "all":
                ids = np.array(conversation_ids(conversation, self._tokenizer), np.int64)
                examples = [(ids, np.ones(len(ids), bool))]
            else:
                examples = answer_examples(conversation, self._tokenizer)
        except TarryError as error:
            raise TarryError(f"{conversation.place}: {error}") from error
        return [_trimmed(ids, scored) for ids, scored in examples if scored[1:].any()]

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


def _trimmed(ids: NDArray[np.int64], scored: NDArray[np.bool_]) -> Example:
    """Nothing predicts the first token, and those after the last target can change no score."""
    scored = scored & (np.arange(len(ids)) > 0)
    end = 1 + np.flatnonzero(scored).max(initial=-1)
    return ids[:end], scored[:end]

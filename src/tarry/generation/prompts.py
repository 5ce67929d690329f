"""Turns a text or a conversation into a prompt's ids. Text in a message never becomes a control token."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from tarry import limits
from tarry.checkpoint.chat_template import Message, check_variables, render, single_turn
from tarry.checkpoint.tokenizer import Tokenizer
from tarry.data.conversations import parse_message
from tarry.errors import TarryError
from tarry.generation.sampling import Sampling
from tarry.generation.tools import Tools

Prompt = str | Sequence[Message]

PRIVATE_USE = 0xF0000
ASSISTANT_TAG = re.compile("think|reason|tool.?call", re.IGNORECASE)


class PromptTooLongError(TarryError):
    def __init__(self, size: str, context: int) -> None:
        super().__init__(f"the prompt has {size}, beyond the model's context of {context}; shorten it")


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling, tools: Tools, context: int) -> list[int]:
    if isinstance(prompt, str) and not sampling.chat:
        _check_characters(tokenizer, len(prompt), context)
        ids = tokenizer.encode(prompt)
    else:
        messages = tools.messages_for_template(_messages(prompt, sampling.system))
        check_variables(sampling.chat_template_kwargs, "tools", "add_generation_prompt")
        _check_characters(tokenizer, sum(len(message["content"]) for message in messages), context)
        ids = encode_conversation(tokenizer, messages, sampling.chat_template_kwargs | tools.template_variables)
    if not ids:
        if tokenizer.end_of_text_id is None:
            raise TarryError("the prompt is empty and the tokenizer has no token to start from; give some text")
        return [tokenizer.end_of_text_id]  # In training, this token precedes each document.
    return ids


def encode_conversation(tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
    """The ids up to the start of the next answer. The template writes any BOS token itself.

    Wherever the caller's text spells a control token, a mark is put inside it. The rendered text is then cut at the
    marks, and each part is encoded alone.
    """
    characters = set(json.dumps([messages, variables], ensure_ascii=False, default=str))
    mark = next(char for char in map(chr, count(PRIVATE_USE)) if char not in characters)
    special, in_template = _control_tokens(tokenizer)

    def marked(value: Any, control: Mapping[int, str]) -> Any:
        return _map_strings(value, lambda text: _mark_spellings(tokenizer, text, control, mark))

    # A model's own turns keep the tags that it writes as text, around its reasoning and its calls.
    control = special | in_template
    in_answers = special | {token: name for token, name in in_template.items() if not ASSISTANT_TAG.search(name)}
    messages = [marked(each, in_answers if each["role"] == "assistant" else control) for each in messages]
    text = render(tokenizer, messages, add_generation_prompt=True, **marked(variables, control))
    first, *parts = re.split("|".join(re.escape(x) for x in (mark, json.dumps(mark)[1:-1], ascii(mark)[1:-1])), text)
    ids = tokenizer.encode(first, start=False)
    # After a line break, a SentencePiece-style tokenizer does not take a part for the start of a word.
    line_break = tokenizer.encode("\n", start=False)
    for part in parts:
        after = tokenizer.encode("\n" + part, start=False)
        is_apart = after[: len(line_break)] == line_break
        ids += after[len(line_break) :] if is_apart else tokenizer.encode(part, start=False)
    return ids


def _messages(prompt: Prompt, system: str | None) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return single_turn(prompt, system)
    if not is_conversation(prompt):
        kind = type(prompt).__name__
        raise TarryError(f"a prompt must be a string or a list of messages, not {kind}; for ids, call the model itself")
    if limits.nests_too_deeply(list(prompt)):
        raise TarryError(f"a message is refused, since {limits.TOO_DEEP}")
    messages = [parse_message(turn) for turn in prompt]
    for message in messages:
        if message["role"] == "developer":  # This is OpenAI's newer name for it.
            message["role"] = "system"
    has_system = system is None or messages[0]["role"] == "system"
    return messages if has_system else [{"role": "system", "content": system}, *messages]


def is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _check_characters(tokenizer: Tokenizer, characters: int, context: int) -> None:
    """Refuses a text that cannot fit, without the time that it would take to encode."""
    if characters > context * limits.TOKEN_CHARACTERS and not tokenizer.drops_text:
        raise PromptTooLongError(f"{characters:,} characters", context)


@lru_cache(maxsize=8)
def _control_tokens(tokenizer: Tokenizer) -> tuple[dict[int, str], dict[int, str]]:
    """The special tokens, and the other added tokens that the chat template writes."""
    added, sources = tokenizer.backend.get_added_tokens_decoder(), "".join(tokenizer.chat_templates.values())
    unknown = getattr(tokenizer.backend.model, "unk_token", None)  # It stands for ordinary text.
    added = {id_: token for id_, token in added.items() if len(token.content.strip()) > 1 and token.content != unknown}
    special = {id_: token.content for id_, token in added.items() if token.special or id_ in tokenizer.stop_ids}
    return special, {id_: token.content for id_, token in added.items() if token.content in sources}


def _mark_spellings(tokenizer: Tokenizer, text: str, control: Mapping[int, str], mark: str) -> str:
    """The tokenizer itself finds them, since it may normalise the text first."""
    tokenizer.check_text(text)
    cuts = []
    for token, (start, end) in zip(*tokenizer.encode_with_offsets(text), strict=True):
        if token in control and len(spelling := text[start:end].strip()) > 1:
            cuts.append(text.index(spelling, start) + 1)
    # What follows a message could complete a spelling that it begins.
    ending = text.rstrip()
    tails = tuple(ending[-size:] for size in range(1, 1 + min(len(ending), limits.TOKEN_CHARACTERS)))
    if any(name.startswith(tails) and name not in tails for name in control.values()):
        cuts.append(len(ending))
    return mark.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_map_strings(key, function): _map_strings(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, function) for item in value]
    return function(value) if isinstance(value, str) else value

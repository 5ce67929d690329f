"""OpenAI's responses, whole or as a stream of chunks. They read sequences that the engine's thread is extending."""

import secrets
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.generation.sampling import Logprob
from tarry.generation.sequence import Request, Sequence, realised_budget

Json = dict[str, Any]

LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Echo(NamedTuple):
    """A prompt's text, and where each of its tokens starts in it."""

    text: str
    offsets: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer, prompt: str | list[int]) -> "Echo":
        if isinstance(prompt, str):  # The text does not hold the token that the tokenizer puts before it.
            ends = [end for _, end in tokenizer.encode_with_offsets(prompt)[1]]
            return Echo(prompt, [0] * len(tokenizer.start_ids) + [0, *ends][: len(ends)] or [0])
        pieces = list(map(tokenizer.token_bytes_or_name, prompt))
        return Echo(
            b"".join(pieces).decode(errors="replace"), list(accumulate(map(_characters, pieces[:-1]), initial=0))
        )


class Choice:
    """Remembers how much of a sequence the client has been sent."""

    def __init__(self, index: int, sequence: Sequence, echo: Echo | None) -> None:
        self.index, self.sequence, self.echo = index, sequence, echo
        self.has_started = self.has_ended = False
        self.characters = self.reasoning_characters = self.tokens = 0
        self.offset = len(echo.text) if echo else 0  # of the next token
        self.calls: list[int] = []  # the characters of each call's arguments


class Response:
    prefix: str
    kinds: tuple[str, str]  # the `object` of a whole response, and of a chunk

    def __init__(self, name: str, request: Request, prompts: list[list[Sequence]], echoes: list[Echo] | None) -> None:
        self._request, self._prompts = request, prompts
        self._header = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        pairs = [(sequence, echoes[nth] if echoes else None) for nth, each in enumerate(prompts) for sequence in each]
        self._choices = [Choice(index, *pair) for index, pair in enumerate(pairs)]

    def whole(self) -> Json:
        choices = [self._whole(choice, self._unsent(choice, choice.sequence.ending)) for choice in self._choices]
        return self._header | {"object": self.kinds[0], "choices": choices, "usage": self.usage()}

    def chunks(self) -> Iterator[Json]:
        """One for each choice that has something new."""
        for choice in self._choices:
            # The ending is set last, so it is read first.
            ending, sequence = choice.sequence.ending, choice.sequence
            if not choice.has_ended and (ending or sequence.token_ids) and ending not in ("error", "cancelled"):
                yield from (self.chunk([part]) for part in self._parts(choice, self._unsent(choice, ending)))

    def chunk(self, choices: list[Json]) -> Json:
        return self._header | {"object": self.kinds[1], "choices": choices}

    def usage(self) -> Json:
        sequences = [choice.sequence for choice in self._choices]
        prompt_tokens = sum(len(choices[0].prompt) for choices in self._prompts)
        completion_tokens = sum(len(sequence.token_ids) for sequence in sequences)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choices[0].reused_tokens for choices in self._prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(each.reasoning_tokens for each in sequences)},
            "budget_requested": self._request.budget,
            "budget_realised": realised_budget(sequences),
        }

    def _unsent(self, choice: Choice, ending: str | None) -> Json:
        raise NotImplementedError

    def _whole(self, choice: Choice, unsent: Json) -> Json:
        return unsent

    def _parts(self, choice: Choice, unsent: Json) -> Iterator[Json]:
        raise NotImplementedError

    def _new_logprobs(self, choice: Choice) -> list[Logprob]:
        new = choice.sequence.logprobs[choice.tokens :]
        choice.tokens += len(new)
        return new

    def _token_text(self, token: int) -> str:
        return self._request.tokenizer.token_bytes_or_name(token).decode(errors="backslashreplace")


class ChatResponse(Response):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _unsent(self, choice: Choice, ending: str | None) -> Json:
        reasoning, _, content, calls = choice.sequence.answer
        delta: Json = {} if choice.has_started else {"role": "assistant", "content": ""}
        delta |= {"reasoning_content": new} if (new := reasoning[choice.reasoning_characters :]) else {}
        delta |= {"content": content[choice.characters :]} if len(content) > choice.characters else {}
        for index, (name, arguments) in enumerate(calls):
            if index >= len(choice.calls):
                call_id = secrets.token_hex(5)[:9]  # Mistral's templates take ids of nine characters only.
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            elif len(arguments) > choice.calls[index]:
                call = {"function": {"arguments": arguments[choice.calls[index] :]}}
            else:
                continue
            delta.setdefault("tool_calls", []).append({"index": index, **call})
        choice.has_started, choice.has_ended = True, ending is not None
        choice.characters, choice.calls = len(content), [len(call.arguments) for call in calls]
        choice.reasoning_characters = len(reasoning)
        reason = "tool_calls" if calls and ending == "end" else _finish_reason(ending)
        return {"index": choice.index, "delta": delta, "logprobs": self._logprobs(choice), "finish_reason": reason}

    def _whole(self, choice: Choice, unsent: Json) -> Json:
        message = unsent.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return unsent | {"message": message}

    def _parts(self, choice: Choice, unsent: Json) -> Iterator[Json]:
        """As at OpenAI, the role and the reason for finishing have chunks of their own.

        Its client would count twice any log-probabilities in a choice's first chunk.
        """
        if role := unsent["delta"].pop("role", None):
            yield unsent | {"delta": {"role": role, "content": ""}, "logprobs": None, "finish_reason": None}
            unsent["delta"] = {key: value for key, value in unsent["delta"].items() if value}
        if unsent["delta"] or (unsent["logprobs"] and unsent["logprobs"]["content"]):
            yield unsent | {"finish_reason": None}
        if unsent["finish_reason"]:
            yield unsent | {"delta": {}, "logprobs": None}

    def _logprobs(self, choice: Choice) -> Json | None:
        if self._request.sampling.logprobs is None:
            return None

        def entry(token: int, logprob: float) -> Json:
            content = list(self._request.tokenizer.token_bytes_or_name(token))
            return {"token": self._token_text(token), "logprob": max(LOWEST_LOGPROB, logprob), "bytes": content}

        return {
            "content": [
                entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top]}
                for token, logprob, top in self._new_logprobs(choice)
                if token not in self._request.format.stop_ids
            ]
        }


class CompletionResponse(Response):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def _unsent(self, choice: Choice, ending: str | None) -> Json:
        echoes, new = choice.echo is not None and not choice.has_started, choice.sequence.text[choice.characters :]
        choice.has_started, choice.has_ended = True, ending is not None
        choice.characters += len(new)
        text, logprobs = choice.echo.text + new if echoes and choice.echo else new, self._logprobs(choice, echoes)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": _finish_reason(ending)}

    def _parts(self, choice: Choice, unsent: Json) -> Iterator[Json]:
        if unsent["text"] or unsent["finish_reason"] or (unsent["logprobs"] and unsent["logprobs"]["tokens"]):
            yield unsent

    def _logprobs(self, choice: Choice, echoes: bool) -> Json | None:
        """Nothing predicts a prompt's first token, so its values are null."""
        if self._request.sampling.logprobs is None:
            return None
        first = choice.sequence.prompt[:1] if echoes else []
        new, offsets = self._new_logprobs(choice), list(choice.echo.offsets if echoes and choice.echo else ())
        scored = (choice.sequence.prompt_logprobs if echoes else []) + new
        ids = first + [each.token for each in scored]
        for each in new:
            offsets.append(choice.offset)
            choice.offset += _characters(self._request.format.token_bytes(each.token))
        tops = [
            {self._token_text(id_): max(LOWEST_LOGPROB, value) for id_, value in [(token, logprob), *reversed(top)]}
            for token, logprob, top in scored
        ]
        return {
            "tokens": list(map(self._token_text, ids)),
            "token_logprobs": [None] * len(first) + [max(LOWEST_LOGPROB, each.logprob) for each in scored],
            "top_logprobs": [None] * len(first) + tops,
            "text_offset": offsets,
        }


def _characters(utf8: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _finish_reason(ending: str | None) -> str | None:
    return ending and ("length" if ending in ("length", "context") else "stop")

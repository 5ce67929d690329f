"""OpenAI's responses, whole or as a stream of chunks. They are built from the engine's updates."""

import secrets
import time
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from tarry.checkpoint.tokenizer import Tokenizer
from tarry.conversation.encoding import Prompt
from tarry.engine.sampling import Logprob
from tarry.engine.sequence import Usage, realised_budget, tokens_per_pass
from tarry.generation.answer import Answer
from tarry.generation.request import Request
from tarry.serving.worker import Update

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
    """What is known of one choice, and how much of that the client has been sent."""

    def __init__(self, index: int, prompt: list[int], echo: Echo | None) -> None:
        self.index, self.prompt, self.echo = index, prompt, echo
        self.answer, self.sent = Answer(), Answer()
        self.tokens = self.reasoning_tokens = 0
        self.logprobs: list[Logprob] = []  # not yet sent
        self.prompt_logprobs: list[Logprob] = []
        self.ending: str | None = None
        self.usage: Usage | None = None
        self.has_started = False
        self.offset = len(echo.text) if echo else 0  # of the next token

    def add(self, update: Update) -> None:
        self.answer, self.reasoning_tokens = update.answer, update.reasoning_tokens
        for event in update.events:
            self.tokens, self.ending, self.usage = self.tokens + len(event.token_ids), event.ending, event.usage
            self.logprobs += event.logprobs
            self.prompt_logprobs += event.prompt_logprobs


class Response:
    prefix: str
    kinds: tuple[str, str]  # the `object` of a whole response, and of a chunk

    def __init__(self, name: str, request: Request, prompts: list[Prompt], echoes: list[Echo] | None) -> None:
        self._request, self._n = request, request.sampling.n
        self._header = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        pairs = [(x.ids, echoes[nth] if echoes else None) for nth, x in enumerate(prompts) for _ in range(self._n)]
        self._choices = [Choice(index, *pair) for index, pair in enumerate(pairs)]
        self.error: Exception | None = None

    @property
    def endings(self) -> set[str | None]:
        return {choice.ending for choice in self._choices}

    def add(self, updates: list[Update]) -> None:
        for update in updates:
            self._choices[update.choice].add(update)
            self.error = self.error or update.events[-1].error

    def whole(self) -> Json:
        choices = [self._whole(choice, self._unsent(choice)) for choice in self._choices]
        return self._header | {"object": self.kinds[0], "choices": choices, "usage": self.usage()}

    def chunks(self, updates: list[Update]) -> Iterator[Json]:
        """Adds the updates, and yields the chunks of the choices that they are of."""
        self.add(updates)
        for choice in (self._choices[index] for index in sorted(update.choice for update in updates)):
            if choice.ending not in ("error", "cancelled"):
                yield from (self.chunk([part]) for part in self._parts(choice, self._unsent(choice)))

    def chunk(self, choices: list[Json]) -> Json:
        return self._header | {"object": self.kinds[1], "choices": choices}

    def usage(self) -> Json:
        choices, usages = self._choices, [choice.usage for choice in self._choices if choice.usage]
        prompt_tokens, completion_tokens = (
            sum(len(x.prompt) for x in choices[:: self._n]),
            sum(x.tokens for x in choices),
        )
        accepted = sum(usage.accepted_tokens for usage in usages)
        details = {
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
            "drafted_tokens": sum(usage.drafted_tokens for usage in usages),
            "accepted_draft_tokens": accepted,
        }
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.reused_tokens for usage in usages[:: self._n])},
            "completion_tokens_details": details,
            "tokens_per_pass": tokens_per_pass(completion_tokens, accepted),
            "budget_requested": self._request.options.budget,
            "budget_realised": realised_budget(usages),
        }

    def _unsent(self, choice: Choice) -> Json:
        raise NotImplementedError

    def _whole(self, choice: Choice, unsent: Json) -> Json:
        return unsent

    def _parts(self, choice: Choice, unsent: Json) -> Iterator[Json]:
        raise NotImplementedError

    def _new_logprobs(self, choice: Choice) -> list[Logprob]:
        new, choice.logprobs = choice.logprobs, []
        return new

    def _token_text(self, token: int) -> str:
        return self._request.tokenizer.token_bytes_or_name(token).decode(errors="backslashreplace")


class ChatResponse(Response):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _unsent(self, choice: Choice) -> Json:
        (reasoning, _, content, calls), sent, ending = choice.answer, choice.sent, choice.ending
        delta: Json = {} if choice.has_started else {"role": "assistant", "content": ""}
        delta |= {"reasoning_content": new} if (new := reasoning[len(sent.reasoning) :]) else {}
        delta |= {"content": new} if (new := content[len(sent.content) :]) else {}
        for index, (name, arguments) in enumerate(calls):
            if index >= len(sent.calls):
                call_id = secrets.token_hex(5)[:9]  # Mistral's templates take ids of nine characters only.
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            elif new := arguments[len(sent.calls[index].arguments) :]:
                call = {"function": {"arguments": new}}
            else:
                continue
            delta.setdefault("tool_calls", []).append({"index": index, **call})
        choice.has_started, choice.sent = True, choice.answer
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

    def _unsent(self, choice: Choice) -> Json:
        echoes, new = choice.echo is not None and not choice.has_started, choice.answer.text[len(choice.sent.text) :]
        choice.has_started, choice.sent, ending = True, choice.answer, choice.ending
        text, logprobs = choice.echo.text + new if echoes and choice.echo else new, self._logprobs(choice, echoes)
        return {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": _finish_reason(ending)}

    def _parts(self, choice: Choice, unsent: Json) -> Iterator[Json]:
        if unsent["text"] or unsent["finish_reason"] or (unsent["logprobs"] and unsent["logprobs"]["tokens"]):
            yield unsent

    def _logprobs(self, choice: Choice, echoes: bool) -> Json | None:
        """Nothing predicts a prompt's first token, so its values are null."""
        if self._request.sampling.logprobs is None:
            return None
        first = choice.prompt[:1] if echoes else []
        new, offsets = self._new_logprobs(choice), list(choice.echo.offsets if echoes and choice.echo else ())
        scored = (choice.prompt_logprobs if echoes else []) + new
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

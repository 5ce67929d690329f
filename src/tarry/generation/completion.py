"""The text side of one sequence: it reads the tokens as they are drawn, and tells the engine which may come next."""

from typing import Any

import numpy as np

from tarry.engine.options import Sampling
from tarry.engine.sampling import Draw, Vector
from tarry.engine.sequence import Sequence
from tarry.generation.answer import Answer, AnswerFormat, AnswerReader
from tarry.generation.grammar import Constraint, Grammars

# The most tokens of a thought, by reasoning effort. Higher efforts have no limit.
THOUGHT_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


class Completion:
    """It is the engine's `Guide`."""

    def __init__(self, form: AnswerFormat, grammars: Grammars | None, sampling: Sampling, lead: str) -> None:
        self._form, self._reader = form, AnswerReader(form, lead)
        self._constraint = Constraint(grammars, lead) if grammars else None
        self._longest_thought = THOUGHT_TOKENS.get(sampling.reasoning_effort or "", np.inf)
        self._forced: list[int] = []  # the tokens that close a thought
        self._tokens = self.reasoning_tokens = 0

    @property
    def answer(self) -> Answer:
        return self._reader.answer

    def choose(self, logits: Vector, draw: Draw) -> int:
        """A thought is closed at its limit, or if the model would end its turn within it, so that an answer follows."""
        reader, constraint = self._reader, self._constraint
        is_due = self.reasoning_tokens >= self._longest_thought and not self._forced
        if is_due and reader.is_thinking and not reader.is_within_character:
            self._forced = self._form.end_of_thought()
        logits = constraint.mask(logits) if constraint else logits
        token = self._forced.pop(0) if self._forced else draw(logits)
        if reader.is_thinking and token in self._form.stop_ids:
            token, *self._forced = self._form.end_of_thought()
        while constraint and not constraint.take(token):
            token = draw(logits := np.where(np.arange(len(logits)) == token, np.float32(-np.inf), logits))
        return token

    def add(self, token: int, is_last: bool) -> str | None:
        """It ends with "end", at an end token or the grammar's end, or with "stop", at a stop string."""
        reader, self._tokens, is_end = self._reader, self._tokens + 1, token in self._form.stop_ids
        if not is_end:
            was_thinking = reader.is_thinking
            reader.add(token)
            self.reasoning_tokens = self._tokens if was_thinking or reader.is_thinking else self.reasoning_tokens
        is_end = is_end or bool(self._constraint and self._constraint.is_complete)
        ending = "end" if is_end else "stop" if reader.has_stopped else None
        if ending or is_last:
            reader.finish()
        return ending

    def lookahead(self) -> "DraftReader":
        return DraftReader(self._constraint, self._form.stop_ids)


class DraftReader:
    """It is the engine's `Lookahead`. It copies the sequence's constraint only when it takes a token."""

    def __init__(self, constraint: Constraint | None, stop_ids: frozenset[int]) -> None:
        self._original = self._constraint = constraint
        self._stop_ids = stop_ids

    def mask(self, logits: Vector) -> Vector:
        return self._constraint.mask(logits) if self._constraint else logits

    def allows(self, token: int) -> bool:
        return not self._constraint or self._constraint.allowed is None or bool(self._constraint.allowed[token])

    def forced_token(self) -> int | None:
        return self._constraint.forced_token() if self._constraint else None

    def take(self, token: int) -> bool:
        if token in self._stop_ids or not self._constraint:
            return token not in self._stop_ids
        if self._constraint is self._original:
            self._constraint = self._constraint.copy()
        return self._constraint.take(token) and not self._constraint.is_complete


def describe(sequence: Sequence[Completion]) -> dict[str, Any]:
    """The result, for JSON."""
    answer, sampler = sequence.guide.answer, sequence.sampler
    lists: dict[str, Any] = {
        "logprobs": sampler.logprobs,
        "uncertainty": sampler.uncertainty,
        "tool_calls": answer.calls,
    }
    optional = {name: [each._asdict() for each in values] for name, values in lists.items() if values}
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    return {"text": answer.text, "token_ids": sequence.token_ids, "ending": sequence.ending} | reasoning | optional

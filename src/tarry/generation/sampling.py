"""The options of generation, and drawing one token from logits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from tarry import limits
from tarry.errors import TarryError
from tarry.evaluation.ensemble import MAX_SAMPLES
from tarry.settings import Settings, split_into_sections

Vector = NDArray[np.float32]  # [vocabulary]

BLOCK = 512
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-20, 1e20  # Beyond these, float32 would overflow, and the draws are the same.
BANNED = -100  # OpenAI's lowest bias, which its clients use to ban a token
ANSWER_TOKENS = 4096  # the default max_new_tokens of an answer in a conversation
THOUGHT_TOKENS = {
    "none": 0,
    "minimal": 128,
    "low": 512,
    "medium": 2048,
}  # by reasoning effort; higher ones have no limit
FROM_GENERATION_CONFIG = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
JSON_OPTIONS = ("logit_bias", "json_schema", "tool_choice", "chat_template_kwargs")


class NotFiniteError(TarryError):
    """The fault is the model's, and not the request's."""


class Sampling(Settings):
    max_new_tokens: NonNegativeInt = 128
    temperature: NonNegativeFloat = 0.8
    top_k: PositiveInt | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=BANNED, le=-BANNED)]] = Field(default_factory=dict)
    seed: NonNegativeInt = 0
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    stop: tuple[str, ...] = ()
    logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    json_schema: dict[str, Any] | None = None
    strict_schema: bool = True
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    speculate: bool = False
    hold: bool = False
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    continue_final_message: bool = True
    cache_salt: str = ""
    samples: int | None = Field(default=None, ge=1, le=MAX_SAMPLES)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Parses keyword arguments. A misspelt one gets an error that names the nearest."""
        as_json = {name: value for name, value in options.items() if name in JSON_OPTIONS and value is not None}
        others = {name: value for name, value in options.items() if name not in JSON_OPTIONS}
        if isinstance(others.get("stop"), str):
            others["stop"] = [others["stop"]]
        return cls.parse(split_into_sections(others, {"sampling": cls})["sampling"] | as_json)

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty string would stop at once; leave it out")
        return stop

    @model_validator(mode="after")
    def _all_have_an_effect(self) -> Self:
        if not self.chat:
            names = "system", "tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message"
            self.require_defaults(*names, because="without chat")
        if self.json_schema is None:
            self.require_defaults("strict_schema", because="without json_schema")
        if not self.tools and self.tool_choice not in ("auto", "none"):
            raise ValueError("tool_choice asks for a call, but there are no tools; give some")
        return self


def model_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling options in a model's generation_config.json, as transformers reads them."""
    defaults: dict[str, Any] = {"max_new_tokens": ANSWER_TOKENS}
    defaults |= {"temperature": 1.0} if generation_config.get("do_sample") else {}
    defaults |= {name: value for name in FROM_GENERATION_CONFIG if (value := generation_config.get(name)) is not None}
    defaults |= {"temperature": 0.0} if generation_config.get("do_sample") is False else {}
    defaults |= {"top_k": None} if defaults.get("top_k") in (0, -1) else {}
    try:
        Sampling.parse(defaults)
    except TarryError as error:
        raise TarryError(f"in the model's generation_config.json, {error}") from None
    return defaults


class Penalties:
    """Applies the bias and the penalties. As in transformers and at OpenAI, only repetition counts the prompt."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, self._counts = sampling, Counter[int]()
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        self._biased = np.array(list(sampling.logit_bias), np.int64)
        self._bias = np.array([-np.inf if x == BANNED else x for x in sampling.logit_bias.values()], np.float32)
        self._counts_tokens = bool(sampling.frequency_penalty or sampling.presence_penalty)

    def add(self, token: int) -> None:
        self._counts[token] += 1
        if self._seen is not None and self._counts[token] == 1:
            self._seen = np.union1d(self._seen, [token])

    def __call__(self, logits: Vector) -> Vector:
        if self._seen is None and not self._counts_tokens and not len(self._biased):
            return logits
        logits, sampling = logits.copy(), self._sampling
        if self._seen is not None:
            seen, penalty = logits[self._seen], sampling.repetition_penalty
            logits[self._seen] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._counts_tokens and self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        logits[self._biased] += self._bias
        return logits


class Logprob(NamedTuple):
    """From the model's own distribution, before any penalty, temperature or grammar."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the most likely tokens, in descending order

    @staticmethod
    def of(logits: Vector, token: int, top: int) -> "Logprob":
        peak = logits.max()
        total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        top = min(top, len(logits))
        best = [int(logits.argmax())] if top == 1 else np.argpartition(logits, -top)[-top:].tolist() if top else []
        pairs = sorted(((each, float(logits[each]) - total) for each in best), key=lambda pair: (-pair[1], pair[0]))
        return Logprob(token, float(logits[token]) - total, pairs)


def sample(logits: Vector, sampling: Sampling, generator: np.random.Generator) -> int:
    """Draws from logits [vocabulary], after applying the temperature, then top-k, top-p and min-p."""
    best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise TarryError("logit_bias bans every token that may come next; ban fewer")
    if not np.isfinite(logits[best]):
        raise NotFiniteError("the model's logits are not finite; its weights are damaged or its training diverged")
    if sampling.temperature == 0:
        return best
    ids = None
    if sampling.top_k is not None and sampling.top_k < len(logits):
        ids = np.sort(np.argpartition(logits, -sampling.top_k)[-sampling.top_k :])
    weights = (logits if ids is None else logits[ids]) - logits[best]
    temperature = min(max(sampling.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE)
    np.exp(np.divide(weights, temperature, out=weights), out=weights)
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        cumulative = descending.cumsum(dtype=np.float64)
        weights[weights < descending[np.searchsorted(cumulative, sampling.top_p * cumulative[-1])]] = 0
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    drawn = _draw(weights, generator.random())
    return drawn if ids is None else int(ids[drawn])


def _draw(weights: Vector, uniform: float) -> int:
    """Samples by the inverse CDF. A cumulative sum of all weights is slow, so it finds the block of weights first."""
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    block = int(blocks.searchsorted(uniform * blocks[-1], side="right"))
    before = blocks[block - 1] if block else 0
    within = weights[block * BLOCK :][:BLOCK].cumsum(dtype=np.float64)
    uniform = min((uniform * blocks[-1] - before) / (blocks[block] - before), 1 - 1e-12)
    return block * BLOCK + int(within.searchsorted(uniform * within[-1], side="right"))

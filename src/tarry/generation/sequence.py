"""A request, and each continuation of its prompts: its tokens, how it samples the next, and when it ends."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from tarry.checkpoint.model import AnyModel
from tarry.errors import TarryError
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.generation.detokenizer import Detokenizer
from tarry.generation.grammar import compile_grammar
from tarry.generation.prompts import Prompt, PromptTooLongError, encode_prompt
from tarry.generation.sampling import Logprob, Penalties, Sampling, Vector, sample
from tarry.generation.speculation import PromptLookup
from tarry.generation.tools import Tools
from tarry.model.core.trace import Cost
from tarry.model.decoding import Logits, RowOptions


class Uncertainty(NamedTuple):
    """Describes the distribution that a token was drawn from, before any temperature."""

    probability: float  # of the token that was drawn
    entropy: float
    mutual_information: float
    conditional_variance: float  # the variance of each probability over the samples, summed over the vocabulary
    flip_rate: float  # the share of the samples whose most likely token is not that of their mean


class Request:
    """What the prompts of one call share. Bad options are refused here, before they can fail a batch."""

    def __init__(
        self,
        model: AnyModel,
        sampling: Sampling,
        budget: float | None,
        context: int | None = None,
        scores_prompt: bool = False,
    ) -> None:
        """With `scores_prompt`, the prompt's tokens get log-probabilities too, at the budget."""
        self.model, self.sampling, self.scores_prompt = model, sampling, scores_prompt
        self.tokenizer, self.context = model.require_tokenizer(), context or model.context_limit
        model.new_cache()  # A model that cannot generate is refused here.
        model.check_budget(budget, sampling.hold)
        self.budget = model.default_budget if budget is None else budget
        seeds = sample_seeds(sampling.seed, sampling.samples or 1)
        self.rows = [RowOptions(self.budget, sampling.hold, seed) for seed in seeds]
        is_routed = model.routes_prompts or scores_prompt
        self.prompt_rows = self.rows if is_routed else [row._replace(budget=1) for row in self.rows]

        # An embedding often has more rows than there are tokens, and sometimes fewer.
        self.vocab_size = min(self.tokenizer.vocab_size, model.config.shape.vocab_size)
        if (highest := max(sampling.logit_bias, default=0)) >= self.vocab_size:
            raise TarryError(f"logit_bias has the id {highest}, beyond the vocabulary of {self.vocab_size}; remove it")
        self.tools = Tools(self.tokenizer, sampling)
        self.grammar = compile_grammar(self.tokenizer, sampling.json_schema, self.tools)
        # A special token decodes to no text, so a stop string that names one is matched by its id.
        for stop in sampling.stop:
            self.tokenizer.check_text(stop)
        named = (self.tokenizer.backend.token_to_id(stop) for stop in sampling.stop)
        self.stop_ids = self.tokenizer.stop_ids | {x for x in named if x is not None and not self.token_bytes(x)}
        self.repeats = Counter[int]()

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) or (self.grammar.spelt.get(token, b"") if self.grammar else b"")

    def encode(self, prompt: Prompt) -> list[int]:
        return self.checked(encode_prompt(self.tokenizer, prompt, self.sampling, self.tools, self.context))

    def checked(self, ids: list[int]) -> list[int]:
        if len(ids) > self.context:
            raise PromptTooLongError(f"{len(ids)} tokens", self.context)
        if not ids or min(ids) < 0 or max(ids) >= self.tokenizer.vocab_size:
            raise TarryError(f"a prompt needs one or more ids from 0 to {self.tokenizer.vocab_size - 1}; check them")
        self.tokenizer.check_ids(max(ids), self.vocab_size)
        return ids

    def seeds(self, prompt: list[int]) -> list[list[int]]:
        """A seed for each choice. It depends on the prompt's tokens and not its index, so it samples as it would alone.

        The count makes choices, and repeats of one prompt, differ from each other.
        """
        digest, choices = zlib.crc32(str(prompt).encode()), self.sampling.n
        self.repeats[digest] += choices
        return [[self.sampling.seed, digest, self.repeats[digest] - choices + nth] for nth in range(choices)]

    def sequences(self, prompt: list[int]) -> list[Sequence]:
        """The choices for a prompt."""
        return [Sequence(self, prompt, seed) for seed in self.seeds(prompt)]


class Sequence:
    """With `samples=S` it takes S rows, which are fed the same tokens and differ in the seed of the model's noise."""

    def __init__(self, request: Request, prompt: list[int], seed: list[int]) -> None:
        self.request, self.prompt, sampling = request, prompt, request.sampling
        self.token_ids: list[int] = []
        self.text = ""  # It leaves out what may still turn out to be a stop string.
        # It is "end" (an end token, or the grammar's end), "stop", "length", "context", "cancelled" or "error".
        self.ending: str | None = None if sampling.max_new_tokens or request.scores_prompt else "length"
        self.error: Exception | None = None
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []  # of all tokens but the first
        self.uncertainty: list[Uncertainty] = []
        self.prompt_cost, self.decoding_cost = Cost(), Cost()
        self.reused_tokens = self.drafted_tokens = self.accepted_tokens = 0

        # The engine keeps these.
        self.cache: Any = None  # It is None while the sequence waits, and while its rows are in a batch.
        self.fed = 0  # how many tokens the cache holds
        self.uses_seed = False
        self.forks: list[Sequence] = []  # the other choices, until they get a copy of the prompt's cache

        self._generator, self._penalties = np.random.default_rng(seed), Penalties(sampling, prompt)
        self._detokenizer, self._written = Detokenizer(sampling.stop), b""
        self._grammar = request.grammar and request.grammar.copy()
        self.lookup: PromptLookup | None = None  # It is large, so it is made at the first draft.

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def unfed(self) -> list[int]:
        return self.prompt[self.fed :] + self.token_ids[max(0, self.fed - len(self.prompt)) :]

    @property
    def tokens_left(self) -> int:
        """The newest token is never fed, so a sequence may be one longer than the context."""
        by_length = self.request.sampling.max_new_tokens - len(self.token_ids)
        return min(by_length, self.request.context + 1 - self.length)

    @property
    def routed_cost(self) -> Cost:
        """The cost that the budget applies to. It leaves out the prompt if the method reads that in full."""
        if self.request.prompt_rows is self.request.rows:
            return self.prompt_cost + self.decoding_cost
        return self.decoding_cost

    def describe(self) -> dict[str, Any]:
        """The result, for JSON."""
        lists: dict[str, list[Any]] = {"logprobs": self.logprobs, "uncertainty": self.uncertainty}
        lists["tool_calls"] = self.request.tools.read(self.text)[1]
        optional = {name: [each._asdict() for each in values] for name, values in lists.items() if values}
        return {"text": self.text, "token_ids": self.token_ids, "ending": self.ending} | optional

    def draft(self, cost: float) -> list[int]:
        if not self.request.sampling.speculate or self.request.sampling.samples or self.fed < self.length - 1:
            return []
        self.lookup = self.lookup or PromptLookup(self.prompt + self.token_ids)
        return self.lookup.draft(cost, self.tokens_left - 1)

    def score_prompt(self, logits: Logits, start: int) -> None:
        """Takes the logits of the prompt's tokens from `start` on."""
        for index, row in enumerate(logits, start):
            if index == len(self.prompt_logprobs) < len(self.prompt) - 1:
                self.prompt_logprobs.append(
                    Logprob.of(row, self.prompt[index + 1], self.request.sampling.logprobs or 0)
                )

    def advance(self, logits: Logits) -> None:
        """Samples the next token from logits [rows, vocabulary]. A failure ends this sequence alone."""
        try:
            if self.tokens_left:
                self._append(self._sample(logits))
            else:
                self.ending = "length"
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        for choice in (self, *self.forks):
            choice.error, choice.ending = error, "error"

    def _sample(self, logits: Logits) -> int:
        sampling, size = self.request.sampling, self.request.vocab_size
        if sampling.samples is None:
            return self._draw(logits[0])
        ensemble = Ensemble.of(torch.from_numpy(logits[:, :size]).split(1))
        token = self._draw(logits[0] if sampling.samples == 1 else ensemble.probabilities[0].log().numpy())
        measures = ensemble.entropy, ensemble.mutual_information, ensemble.conditional_variance, ensemble.flip_rate
        self.uncertainty.append(Uncertainty(float(ensemble.probabilities[0, token]), *map(float, measures)))
        return token

    def _draw(self, logits: Vector) -> int:
        sampling, adjusted = self.request.sampling, self._penalties(logits[: self.request.vocab_size])
        token = sample(self._grammar.mask(adjusted) if self._grammar else adjusted, sampling, self._generator)
        if sampling.logprobs is not None:
            self.logprobs.append(Logprob.of(logits, token, sampling.logprobs))
        return token

    def _append(self, token: int) -> None:
        self.token_ids.append(token)
        is_end = token in self.request.stop_ids
        if not is_end:
            if self._detokenizer.stop and self.request.tools.schemas:
                self._written += self.request.token_bytes(token)
                if self.request.tools.has_begun_call(self._written.decode(errors="ignore")):
                    self._detokenizer.stop = ()  # A stop string would cut the call short.
            self.text += self._detokenizer.add(self.request.token_bytes(token))
            self._penalties.add(token)
            if self._grammar:
                self._grammar.add(token)
            if self.lookup:
                self.lookup.add(token)
        if is_end or (self._grammar and self._grammar.is_complete):
            ending = "end"
        elif self._detokenizer.stopped:
            ending = "stop"
        elif not self.tokens_left:
            ending = "length" if len(self.token_ids) == self.request.sampling.max_new_tokens else "context"
        else:
            return
        self.text += self._detokenizer.flush()
        self.ending = ending


def realised_budget(sequences: list[Sequence]) -> float:
    routed = sum((sequence.routed_cost for sequence in sequences), Cost())
    return (routed if routed.tokens else sum((sequence.prompt_cost for sequence in sequences), Cost())).budget

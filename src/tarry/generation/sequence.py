"""A request, and each continuation of its prompts: its tokens, how it samples the next, and when it ends."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from tarry.checkpoint.model import AnyModel
from tarry.conversation.encoding import Prompt
from tarry.conversation.template import template_of
from tarry.errors import TarryError
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.generation.answer import Answer, AnswerFormat, AnswerReader
from tarry.generation.grammar import Constraint, Grammars
from tarry.generation.prompts import (
    PromptSource,
    PromptTooLongError,
    check_prompt,
    conversation_prompt,
    template_variables,
    text_prompt,
)
from tarry.generation.sampling import ANSWER_TOKENS, THOUGHT_TOKENS, Logprob, Penalties, Sampling, Vector, sample
from tarry.generation.speculation import PromptLookup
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
        follows_load: bool = False,
    ) -> None:
        """With `scores_prompt`, the prompt's tokens get log-probabilities too, at the budget.

        With `follows_load`, its sequences run at budget 1 whenever that is both faster and better.
        """
        self.model, self.scores_prompt = model, scores_prompt
        self.tokenizer, self.context = model.require_tokenizer(), context or model.context_limit
        template = template_of(self.tokenizer) if sampling.chat else None
        if template and template.reasons and "max_new_tokens" not in sampling.model_fields_set:
            sampling = sampling.model_copy(update={"max_new_tokens": ANSWER_TOKENS})  # A thought comes first.
        self.sampling = sampling
        model.new_cache()  # A model that cannot generate is refused here.
        model.check_budget(budget, sampling.hold)
        self.budget = budget if budget is not None else model.default_budget if model.budget_pays(1) else 1.0
        seeds = sample_seeds(sampling.seed, sampling.samples or 1)
        self.rows = [RowOptions(self.budget, sampling.hold, seed) for seed in seeds]
        self.full_rows = [row._replace(budget=1) for row in self.rows]
        self.prompt_rows = self.rows if model.routes_prompts or scores_prompt else self.full_rows
        self.follows_load = follows_load and not sampling.hold

        # An embedding often has more rows than there are tokens, and sometimes fewer.
        self.vocab_size = min(self.tokenizer.vocab_size, model.config.shape.vocab_size)
        if (highest := max(sampling.logit_bias, default=0)) >= self.vocab_size:
            raise TarryError(f"logit_bias has the id {highest}, beyond the vocabulary of {self.vocab_size}; remove it")
        self.format = AnswerFormat(self.tokenizer, template, sampling)
        self.grammars = Grammars(self.format, sampling) if self.format.tools or self.format.is_json else None
        self._variables = template_variables(template, sampling, self.format.shown_tools) if template else {}
        self.repeats = Counter[int]()

    def encode(self, source: PromptSource) -> Prompt:
        template, sampling = self.format.template, self.sampling
        if isinstance(source, str) and template is None:
            return self.checked(text_prompt(self.tokenizer, source, self.context))
        check_prompt(source)
        template = template or template_of(self.tokenizer)
        prompt = conversation_prompt(template, source, self._variables, sampling, self.context)
        if prompt.lead and self.grammars and not Constraint(self.grammars, prompt.lead).fits_lead:
            # The last message cannot be the start of this answer, so it is a finished turn.
            sampling = sampling.model_copy(update={"continue_final_message": False})
            prompt = conversation_prompt(template, source, self._variables, sampling, self.context)
        return self.checked(prompt)

    def checked(self, prompt: Prompt) -> Prompt:
        if len(ids := prompt.ids) > self.context:
            raise PromptTooLongError(f"{len(ids)} tokens", self.context)
        if not ids or min(ids) < 0 or max(ids) >= self.tokenizer.vocab_size:
            raise TarryError(f"a prompt needs one or more ids from 0 to {self.tokenizer.vocab_size - 1}; check them")
        self.tokenizer.check_ids(max(ids), self.vocab_size)
        return prompt

    def seeds(self, prompt: Prompt) -> list[list[int]]:
        """A seed for each choice. It depends on the prompt's tokens and not its index, so it samples as it would alone.

        The count makes choices, and repeats of one prompt, differ from each other.
        """
        digest, choices = zlib.crc32(str(prompt.ids).encode()), self.sampling.n
        self.repeats[digest] += choices
        return [[self.sampling.seed, digest, self.repeats[digest] - choices + nth] for nth in range(choices)]

    def sequences(self, prompt: Prompt) -> list[Sequence]:
        """The choices for a prompt."""
        return [Sequence(self, prompt, seed) for seed in self.seeds(prompt)]


class Sequence:
    """With `samples=S` it takes S rows, which are fed the same tokens and differ in the seed of the model's noise."""

    def __init__(self, request: Request, prompt: Prompt, seed: list[int]) -> None:
        self.request, self.prompt, sampling = request, prompt.ids, request.sampling
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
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
        self.rows = request.rows  # the options of its next decoding step
        self.decodes_as_prompt = True  # whether its new tokens have filled the cache as they would in a prompt
        self.uses_seed = False
        self.forks: list[Sequence] = []  # the other choices, until they get a copy of the prompt's cache

        self._generator, self._penalties = np.random.default_rng(seed), Penalties(sampling, prompt.ids)
        self._reader = AnswerReader(request.format, prompt.lead)
        self._constraint = request.grammars and Constraint(request.grammars, prompt.lead)
        self._forced: list[int] = []  # the tokens that close a thought at its limit
        self.lookup: PromptLookup | None = None  # It is large, so it is made at the first draft.

    @property
    def answer(self) -> Answer:
        return self._reader.answer

    @property
    def text(self) -> str:
        return self._reader.answer.text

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
        lists["tool_calls"] = list(self.answer.calls)
        optional = {name: [each._asdict() for each in values] for name, values in lists.items() if values}
        reasoning = {"reasoning_content": self.answer.reasoning} if self.answer.reasoning else {}
        return {"text": self.text, "token_ids": self.token_ids, "ending": self.ending} | reasoning | optional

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
        token = self._forced_token()
        if token is None:
            adjusted = self._constraint.mask(adjusted) if self._constraint else adjusted
            token = sample(adjusted, sampling, self._generator)
        if token in self.request.format.stop_ids and self._reader.is_thinking:  # An answer must follow a thought.
            token, *self._forced = self.request.format.end_of_thought()
        while self._constraint and not self._constraint.take(token):
            adjusted = np.where(np.arange(len(adjusted)) == token, np.float32(-np.inf), adjusted)
            token = sample(adjusted, sampling, self._generator)
        if sampling.logprobs is not None:
            self.logprobs.append(Logprob.of(logits, token, sampling.logprobs))
        return token

    def _forced_token(self) -> int | None:
        """A thought that reaches the limit of its reasoning effort is closed, so that the model answers."""
        limit, reader = THOUGHT_TOKENS.get(self.request.sampling.reasoning_effort or ""), self._reader
        is_due = limit is not None and self.reasoning_tokens >= limit and not self._forced
        if is_due and reader.is_thinking and not reader.is_within_character:
            self._forced = self.request.format.end_of_thought()
        return self._forced.pop(0) if self._forced else None

    def _append(self, token: int) -> None:
        self.token_ids.append(token)
        is_end = token in self.request.format.stop_ids
        if not is_end:
            was_thinking = self._reader.is_thinking
            self._reader.add(token)
            if was_thinking or self._reader.is_thinking:
                self.reasoning_tokens = len(self.token_ids)
            self._penalties.add(token)
            if self.lookup:
                self.lookup.add(token)
        if is_end or (self._constraint and self._constraint.is_complete):
            ending = "end"
        elif self._reader.has_stopped:
            ending = "stop"
        elif not self.tokens_left:
            ending = "length" if len(self.token_ids) == self.request.sampling.max_new_tokens else "context"
        else:
            return
        self._reader.finish()
        self.ending = ending


def realised_budget(sequences: list[Sequence]) -> float:
    routed = sum((sequence.routed_cost for sequence in sequences), Cost())
    return (routed if routed.tokens else sum((sequence.prompt_cost for sequence in sequences), Cost())).budget

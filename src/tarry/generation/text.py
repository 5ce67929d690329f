"""`tarry.generate` and `tarry.stream`: prefill the prompts, and then sample and decode until every one has ended."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tarry.checkpoint.chat_template import chat_prompt
from tarry.checkpoint.model import AnyModel
from tarry.errors import TarryError
from tarry.evaluation.ensemble import Ensemble, sample_seeds
from tarry.generation.detokenizer import Detokenizer
from tarry.generation.sampling import Sampling, sample
from tarry.model.core.trace import Cost
from tarry.model.decoding import DecodingBatch, Logits, RowOptions
from tarry.settings import split_into_sections

logger = logging.getLogger(__name__)

COST_INTERVAL = 32  # Costs are summed once in this many steps, which is faster than after each.


class Piece(NamedTuple):
    row: int  # the index of the prompt that the text continues
    text: str


class Uncertainty(NamedTuple):
    """Describes the distribution that a token was drawn from, before any temperature."""

    probability: float  # of the token that was drawn
    entropy: float
    mutual_information: float
    conditional_variance: float  # the variance of each probability over the samples, summed over the vocabulary
    flip_rate: float  # the share of the samples whose most likely token is not that of their mean


class Generation:
    """Iterating over it yields pieces of text. The attributes have one entry for each prompt, and grow as it runs.

    With `samples=S`, a prompt still gives one text, but takes S consecutive rows of the batch. They are fed the same
    tokens, and differ in the seed of a stochastic model, such as one with variational neurons.
    """

    def __init__(self, model: AnyModel, prompts: list[list[int]], sampling: Sampling, budget: float | None) -> None:
        self.texts = ["" for _ in prompts]
        self.token_ids: list[list[int]] = [[] for _ in prompts]
        # An ending is "end" (an end token), "stop" (a stop string), "length" or "context".
        self.endings: list[str | None] = [None for _ in prompts]
        self.uncertainty: list[list[Uncertainty]] = [[] for _ in prompts]  # for each token, if `samples` was given

        self._model, self._prompts, self._sampling = model, prompts, sampling
        self._tokenizer = model.require_tokenizer()
        self._stop_ids = self._tokenizer.stop_ids | self._special_stop_ids()
        self._detokenizers = [Detokenizer(sampling.stop) for _ in prompts]
        # A prompt's generator depends on its tokens and not its index, so it samples as it would alone.
        # The count makes repeats of one prompt differ from each other.
        self._generators = [
            np.random.default_rng([sampling.seed, zlib.crc32(str(ids).encode()), prompts[:index].count(ids)])
            for index, ids in enumerate(prompts)
        ]
        self._samples = sampling.samples or 1
        rows = [RowOptions(budget, sampling.hold, seed) for seed in sample_seeds(sampling.seed, self._samples)]
        self._batch, self._cost = DecodingBatch(model, rows * len(prompts)), Cost()
        self._prompt_cost = Cost()  # This is set apart only if the prompts are read at budget 1.
        self._pieces = self._run()

    def __iter__(self) -> Iterator[Piece]:
        return self._pieces

    @property
    def cost(self) -> Cost:
        """The cost so far, of the prompts and the new tokens, over all samples."""
        self._sum_costs()
        return self._prompt_cost + self._cost

    @property
    def budget_realised(self) -> float:
        """The realised budget so far. It leaves out the prompts if the method reads them in full."""
        self._sum_costs()
        return (self._cost if self._cost.tokens else self._prompt_cost).budget

    def _run(self) -> Iterator[Piece]:
        if not self._prompts or not self._sampling.max_new_tokens:
            self.endings = ["length" for _ in self._prompts]
            return
        running = list(range(len(self._prompts)))  # the prompts in the batch, in its order
        logits = self._prefill()
        while True:
            for index, prompt_logits in zip(running, logits.reshape(len(running), self._samples, -1), strict=True):
                text = self._append(index, self._sample(index, prompt_logits))
                if text:
                    yield Piece(index, text)
            running = self._remove_ended(running)
            if not running or len(self._batch.calls) >= COST_INTERVAL:
                self._sum_costs()
            if not running:
                return
            logits = self._decode(running)

    def _prefill(self) -> Logits:
        rows = [torch.tensor(ids) for ids in self._prompts for _ in range(self._samples)]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)
        logits = self._batch.prefill(padded, mask=padded >= 0)
        if not self._model.routes_prompts:
            self._prompt_cost = self._batch.calls.pop().cost
        return logits

    def _decode(self, running: list[int]) -> Logits:
        return self._batch.decode([self.token_ids[index][-1] for index in running for _ in range(self._samples)])

    def _sample(self, index: int, logits: Logits) -> int:
        """Draws a prompt's next token from logits [samples, vocabulary]."""
        logits = logits[:, : self._tokenizer.vocab_size]  # An embedding often has more rows than there are tokens.
        if self._sampling.samples is None:
            return sample(logits[0], self._sampling, self._generators[index])
        return self._sample_from_ensemble(index, logits)

    def _sample_from_ensemble(self, index: int, logits: Logits) -> int:
        """Draws from the mean of the samples' probabilities, and records how much they disagree."""
        ensemble = Ensemble.of(torch.from_numpy(logits).split(1))
        mean_logits = logits[0] if self._samples == 1 else ensemble.probabilities[0].log().numpy()
        token = sample(mean_logits, self._sampling, self._generators[index])
        self.uncertainty[index].append(
            Uncertainty(
                probability=float(ensemble.probabilities[0, token]),
                entropy=float(ensemble.entropy),
                mutual_information=float(ensemble.mutual_information),
                conditional_variance=float(ensemble.conditional_variance),
                flip_rate=float(ensemble.flip_rate),
            )
        )
        return token

    def _append(self, index: int, token: int) -> str:
        """Adds a token, sets the prompt's ending if it is done, and returns the text that has become final."""
        detokenizer = self._detokenizers[index]
        self.token_ids[index].append(token)
        text = "" if token in self._stop_ids else detokenizer.add(self._tokenizer.token_bytes(token))
        self.endings[index] = self._ending(index, token)
        if self.endings[index]:
            text += detokenizer.flush()
        self.texts[index] += text
        return text

    def _ending(self, index: int, token: int) -> str | None:
        new_tokens, context = len(self.token_ids[index]), self._model.context_limit
        if token in self._stop_ids:
            return "end"
        if self._detokenizers[index].stopped:
            return "stop"
        if new_tokens == self._sampling.max_new_tokens:
            return "length"
        if len(self._prompts[index]) + new_tokens > context:  # The newest token has not been fed yet.
            logger.warning("stopped after %d new tokens, at the end of the model's context of %d", new_tokens, context)
            return "context"
        return None

    def _remove_ended(self, running: list[int]) -> list[int]:
        """Frees the rows of the prompts that have ended, and returns the other prompts."""
        prompt_of_row = [index for index in running for _ in range(self._samples)]
        ended = [row for row, index in enumerate(prompt_of_row) if self.endings[index]]
        if ended:
            self._batch.remove_rows(ended)
        return [index for index in running if not self.endings[index]]

    def _sum_costs(self) -> None:
        self._cost = sum((call.cost for call in self._batch.calls), self._cost)
        self._batch.calls.clear()

    def _special_stop_ids(self) -> set[int]:
        """A special token decodes to no text, so a stop string that names one is matched by its id."""
        ids = (self._tokenizer.backend.token_to_id(stop) for stop in self._sampling.stop)
        return {token for token in ids if token is not None and not self._tokenizer.token_bytes(token)}


def stream(model: AnyModel, prompts: str | Sequence[str], *, budget: float | None = None, **options: Any) -> Generation:
    """Continues prompts of any lengths as one batch, and yields the text in pieces.

    `budget` is the share of the blocks' work to do: 1 skips nothing, and None is the model's default.
    It is met on average. With `hold`, the thresholds adapt as they go, so that each text meets it.

    Other options: `max_new_tokens` (128), `temperature` (0.8; 0 is greedy), `top_k`, `top_p`, `seed` (0), and
    `stop`, a string or several, which end a text and are left out of it.
    `chat` makes each prompt a user's message in the model's chat template, after an optional `system` message.
    `samples` draws each token from the mean of that many passes of a stochastic model, and fills `uncertainty`.
    """
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    # Splitting the options, even into one section, gives a misspelt one an error that names the nearest.
    sampling = Sampling.parse(split_into_sections(options, {"sampling": Sampling})["sampling"])
    model.check_budget(budget, sampling.hold)  # A bad budget is refused now, and not at the first piece.
    prompts = [prompts] if isinstance(prompts, str) else prompts
    return Generation(model, [_prompt_ids(model, prompt, sampling) for prompt in prompts], sampling, budget)


@overload
def generate(model: AnyModel, prompts: str, *, budget: float | None = None, **options: Any) -> str: ...
@overload
def generate(model: AnyModel, prompts: Sequence[str], *, budget: float | None = None, **options: Any) -> list[str]: ...
def generate(
    model: AnyModel, prompts: str | Sequence[str], *, budget: float | None = None, **options: Any
) -> str | list[str]:
    """The continuation of each prompt. The options are those of `stream`."""
    generation = stream(model, prompts, budget=budget, **options)
    for _ in generation:
        pass
    return generation.texts[0] if isinstance(prompts, str) else generation.texts


def _prompt_ids(model: AnyModel, prompt: str, sampling: Sampling) -> list[int]:
    tokenizer, context = model.require_tokenizer(), model.context_limit
    if not isinstance(prompt, str):
        raise TarryError(f"a prompt must be a string, not {type(prompt).__name__}; for ids, call the model itself")
    if sampling.chat:  # The template writes any BOS token itself.
        ids = tokenizer.encode(chat_prompt(tokenizer, prompt, sampling.system), start=False)
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        if tokenizer.end_of_text_id is None:
            raise TarryError("the prompt is empty and the tokenizer has no token to start from; give some text")
        return [tokenizer.end_of_text_id]  # In training, this token precedes each document.
    if len(ids) > context:
        raise TarryError(f"the prompt has {len(ids)} tokens, beyond the model's context of {context}; shorten it")
    return ids

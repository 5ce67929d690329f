"""`tarry.generate` and `tarry.stream`."""

import logging
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from tarry.checkpoint.model import Model
from tarry.errors import TarryError
from tarry.generation.chat import chat_prompt
from tarry.generation.passes import Decodings, Uncertainty
from tarry.generation.sampling import Sampling, sample
from tarry.generation.transcript import Transcript
from tarry.model.core.trace import Cost
from tarry.settings import distribute

logger = logging.getLogger(__name__)

CALLS_UNCOUNTED = 32  # their costs are added up in one go, which is quicker


class Piece(NamedTuple):
    row: int  # which prompt it continues
    text: str


class Generation:
    """Iterate over it for pieces of text as they come. The attributes describe what has come so far."""

    def __init__(self, model: Model, prompts: list[list[int]], sampling: Sampling, budget: float | None) -> None:
        self.texts = ["" for _ in prompts]
        self.token_ids: list[list[int]] = [[] for _ in prompts]
        self.endings: list[str | None] = [None for _ in prompts]  # "end", "stop", "length" or "context"
        self.uncertainty: list[list[Uncertainty]] = [[] for _ in prompts]  # of each token, if `samples` was given
        self._model, self._prompts, self._sampling = model, prompts, sampling
        self._decoding, self._cost = Decodings(model, budget, sampling), Cost()
        self._tokenizer = model.require_tokenizer()
        # A special token spells nothing, so as a stop string it is matched by its id.
        named = [self._tokenizer.backend.token_to_id(stop) for stop in sampling.stop]
        silent = {token for token in named if token is not None and not self._tokenizer.token_bytes(token)}
        self._stop_ids = self._tokenizer.stop_ids | silent
        self._transcripts = [Transcript(sampling.stop) for _ in prompts]
        # A row samples as it would alone, except that repeats of one prompt differ from each other.
        self._randoms = [
            np.random.default_rng([sampling.seed, zlib.crc32(str(ids).encode()), prompts[:row].count(ids)])
            for row, ids in enumerate(prompts)
        ]
        self._pieces = self._run()

    def __iter__(self) -> Iterator[Piece]:
        return self._pieces

    @property
    def cost(self) -> Cost:
        """Of the prompts too, and of every pass."""
        self._cost += self._decoding.take_cost()
        return self._cost

    def _run(self) -> Iterator[Piece]:
        if not self._prompts or not self._sampling.max_new_tokens:
            self.endings = ["length" for _ in self._prompts]
            return
        rows, decoding = list(range(len(self._prompts))), self._decoding
        padded = pad_sequence([torch.tensor(ids) for ids in self._prompts], batch_first=True, padding_value=-1)
        logits = decoding.feed(padded, padded >= 0)
        while True:
            for index, row in enumerate(rows):
                token = sample(logits[index], self._sampling, self._randoms[row])
                if (uncertainty := decoding.uncertainty(index, token)) is not None:
                    self.uncertainty[row].append(uncertainty)
                if text := self._extend(row, token):
                    self.texts[row] += text
                    yield Piece(row, text)
            going = [index for index, row in enumerate(rows) if self.endings[row] is None]
            if not going or decoding.uncounted_calls >= CALLS_UNCOUNTED:
                self._cost += decoding.take_cost()
            if not going:
                decoding.close()
                return
            if len(going) < len(rows):
                rows = [rows[index] for index in going]
                decoding.keep_rows(going)
            logits = decoding.step([self.token_ids[row][-1] for row in rows])

    def _extend(self, row: int, token: int) -> str:
        """Add a token to a row, end the row if it is done, and return the text that is now certain."""
        made, transcript, context = (self.token_ids[row], self._transcripts[row], self._model.config.shape.context)
        made.append(token)
        if token in self._stop_ids:
            self.endings[row] = "end"
            return transcript.finish()
        text = transcript.add(self._tokenizer.token_bytes(token))
        if transcript.stopped:
            self.endings[row] = "stop"
        elif len(made) == self._sampling.max_new_tokens:
            self.endings[row] = "length"
        elif len(self._prompts[row]) + len(made) > context:
            self.endings[row] = "context"
            logger.warning("stopped after %d new tokens, at the end of the model's context of %d", len(made), context)
        return text + transcript.finish() if self.endings[row] else text


def stream(model: Model, prompts: str | Sequence[str], *, budget: float | None = None, **options: Any) -> Generation:
    """Continue prompts of any lengths together, piece by piece.

    Options: `max_new_tokens` (128), `temperature` (0.8; 0 is greedy), `top_k`, `top_p`, `seed` (0), and
    `stop`, a string or several, which end a row and are left out of it. `hold` keeps each row at the budget.
    `chat` makes each prompt a user's message in the model's chat template, after an optional `system` message.
    `samples` draws each token from the mean of that many noisy passes, and fills `uncertainty`.
    """
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    sampling = Sampling.parse(distribute(options, {"sampling": Sampling})["sampling"])
    model.depth.policy(budget, sampling.hold)  # refuse now, not at the first piece
    prompts = [prompts] if isinstance(prompts, str) else prompts
    return Generation(model, [_prompt_ids(model, prompt, sampling) for prompt in prompts], sampling, budget)


@overload
def generate(model: Model, prompts: str, *, budget: float | None = None, **options: Any) -> str: ...
@overload
def generate(model: Model, prompts: Sequence[str], *, budget: float | None = None, **options: Any) -> list[str]: ...
def generate(
    model: Model, prompts: str | Sequence[str], *, budget: float | None = None, **options: Any
) -> str | list[str]:
    """The continuation of each prompt. The options are those of `stream`."""
    generation = stream(model, prompts, budget=budget, **options)
    for _ in generation:
        pass
    return generation.texts[0] if isinstance(prompts, str) else generation.texts


def _prompt_ids(model: Model, prompt: str, sampling: Sampling) -> list[int]:
    tokenizer, context = model.require_tokenizer(), model.config.shape.context
    if not isinstance(prompt, str):
        raise TarryError(f"a prompt must be a string, not {type(prompt).__name__}; for ids, call the model itself")
    if sampling.chat:  # a template writes any BOS token itself
        ids = tokenizer.encode(chat_prompt(tokenizer, prompt, sampling.system), start=False)
    else:
        ids = tokenizer.encode(prompt)
    if not ids:
        if tokenizer.end_id is None:
            raise TarryError("the prompt is empty and the tokenizer has no token to start from; give some text")
        return [tokenizer.end_id]  # what precedes a document in training
    if len(ids) > context:
        raise TarryError(f"the prompt has {len(ids)} tokens, beyond the model's context of {context}; shorten it")
    return ids

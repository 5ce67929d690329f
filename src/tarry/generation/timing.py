"""Times decoding with and without speculation. The two take short turns, so that the machine's noise hits both."""

from collections.abc import Iterable
from operator import sub
from time import perf_counter
from typing import Any, NamedTuple

from tarry.checkpoint.model import AnyModel
from tarry.conversation.encoding import Prompt
from tarry.engine.engine import Engine
from tarry.engine.options import BANNED, Sampling
from tarry.engine.sequence import Sequence, tokens_per_pass
from tarry.generation.request import Request

TOKENS_PER_TURN = 16
TEMPERATURE = 0.7  # Greedy text often repeats itself, which would flatter prompt lookup.


class SpeculationTimes(NamedTuple):
    """Of the tokens after each text's first. The drafter's reading of the prompts is included."""

    tokens: int
    accepted: int
    plain_seconds: float
    drafting_seconds: float

    @staticmethod
    def total(parts: Iterable["SpeculationTimes"]) -> "SpeculationTimes":
        return SpeculationTimes(*map(sum, zip(*parts, strict=True)))

    def figures(self) -> dict[str, float]:
        return {
            "plain_tokens_per_second": self.tokens / self.plain_seconds,
            "tokens_per_second": self.tokens / self.drafting_seconds,
            "speed_up": self.plain_seconds / self.drafting_seconds,
            "tokens_per_pass": tokens_per_pass(self.tokens, self.accepted),
        }


def time_speculation(model: AnyModel, prompts: list[list[int]], new_tokens: int) -> SpeculationTimes:
    """Continues the prompts in one batch, past any end token. The context must have room. Warm up first."""
    tokenizer, runs = model.require_tokenizer(), []
    endless = {token: BANNED for token in tokenizer.stop_ids if token < model.config.shape.vocab_size}
    for speculate in (False, True):
        options = {"max_new_tokens": 1 + new_tokens, "temperature": TEMPERATURE, "logit_bias": endless}
        request, engine = Request(model, Sampling.of(options | {"speculate": speculate}), None), Engine(model)
        sequences = [request.sequences(request.checked(Prompt(ids)))[0] for ids in prompts]
        for sequence in sequences:
            engine.add([sequence])
        runs.append((engine, sequences))

    def advance(run: int, goal: int) -> float:
        (engine, sequences), start = runs[run], perf_counter()
        while any(len(sequence.token_ids) < goal and not sequence.ending for sequence in sequences):
            for event in engine.step().values():
                if event.error:
                    raise event.error
        return perf_counter() - start

    seconds = [0.0, 0.0]
    for run in (0, 1):
        advance(run, 1)
    # In a batch, some texts have begun to decode while the last prompt is read.
    before = [_counts(sequences) for _, sequences in runs]
    for turn, goal in enumerate(range(1 + TOKENS_PER_TURN, 1 + TOKENS_PER_TURN + new_tokens, TOKENS_PER_TURN)):
        for run in (turn % 2, 1 - turn % 2):
            seconds[run] += advance(run, goal)
    (plain, _), (tokens, accepted) = (map(sub, _counts(runs[run][1]), before[run]) for run in (0, 1))
    return SpeculationTimes(tokens, accepted, seconds[0] * tokens / plain, seconds[1])


def _counts(sequences: list[Sequence[Any]]) -> tuple[int, int]:
    return sum(len(x.token_ids) for x in sequences), sum(x.accepted_tokens for x in sequences)

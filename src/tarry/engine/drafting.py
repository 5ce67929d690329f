"""Speculative decoding: drafters guess a sequence's next tokens, and the model checks them.

One pass gives the logits after every drafted token. The sequence samples from them in turn, as it would without a
draft, and goes on for as long as it draws the drafted token. So a draft changes neither greedy nor seeded text.
"""

from contextlib import suppress
from typing import Any, NamedTuple

from tarry.engine.estimates import Tally
from tarry.engine.lookup import PromptLookup
from tarry.engine.sampling import Vector
from tarry.engine.sequence import Sequence, Source
from tarry.errors import TarryError
from tarry.model.runner import Hidden, Scores

LONGEST_DRAFT = 11


class Guess(NamedTuple):
    token: int
    chance: float  # that the model draws it, if it has drawn the draft before it
    source: Source
    tally: Tally | None = None  # of guesses like this one


class Draft:
    """One sequence's guesses in one step. It grows a token at a time, from whichever drafter is best there."""

    def __init__(self, sequence: Sequence[Any]) -> None:
        self.sequence, self.text = sequence, sequence.prompt + sequence.token_ids
        self.ids: list[int] = []
        self.guesses: list[Guess] = []  # A last one may have been too unlikely for `ids`, and is still tallied.
        self.states: list[Hidden] = []  # a draft head's, from the model's own on
        self.chance = 1.0  # that all of it stands
        self._longest, self._lookahead = min(LONGEST_DRAFT, sequence.tokens_left - 1), sequence.guide.lookahead()
        sequence.lookup = self._lookup = sequence.lookup or PromptLookup(self.text)

    @property
    def has_room(self) -> bool:
        return len(self.ids) < self._longest

    def free_guess(self, forced: Tally) -> Guess | None:
        """The likelier of the grammar's and prompt lookup's, which take no time. `forced` tallies the grammar's."""
        guesses = []
        with suppress(TarryError):  # The grammar's fault is reported if the sequence itself comes this far.
            token = self._lookahead.forced_token()
            if token is not None and token < self.sequence.options.vocab_size:
                guesses.append(Guess(token, forced.rate, "grammar", forced))
            if (found := self._lookup.guess(self.ids)) and self._lookahead.allows(found[0]):
                guesses.append(Guess(*found, "lookup"))
        return max(guesses, key=lambda guess: guess.chance, default=None)

    def draw(self, logits: Vector) -> tuple[int, float] | None:
        """The token that the sequence would draw next from a drafter's logits, and the drafter's confidence."""
        with suppress(TarryError):  # The drafter's logits may be damaged, or have no allowed token.
            return self.sequence.sampler.guess(logits, self.ids, self._lookahead.mask)
        return None

    def offer(self, guess: Guess, price: float) -> bool:
        """Takes the guess if the chance that the whole draft then stands is above the price."""
        self.guesses.append(guess)
        is_taken = self.chance * guess.chance > price and self._lookahead.take(guess.token)
        if is_taken:
            self.ids.append(guess.token)
            self.chance *= guess.chance
        return is_taken

    def verify(self, scores: Scores) -> None:
        """Samples for as long as the draft is right, and takes the rest back. It was the last of the tokens fed."""
        sequence, accepted = self.sequence, 0
        for place in range(-1 - len(self.ids), 0):
            sequence.advance(scores, place)
            if sequence.error or accepted == len(self.guesses):
                break
            guess = self.guesses[accepted]
            is_right = sequence.token_ids[-1] == guess.token
            if guess.source == "drafter" and guess.tally:
                sequence.trust.add(is_right, guess.tally.rate)
            if guess.tally:
                guess.tally.add(is_right)
            if not is_right or accepted == len(self.ids) or sequence.ending:
                break
            sequence.sources[-1], accepted = guess.source, accepted + 1
        sequence.drafted_tokens += len(self.ids)
        if rejected := len(self.ids) - accepted:
            sequence.cache.rewind(rejected)
            sequence.fed -= rejected

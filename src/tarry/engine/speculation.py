"""Decides, in each step, which drafters run and how long each draft is.

Everything is priced in tokens: some time costs the tokens that the engine has lately made in as much time. A guess is
checked if the chance that the draft stands as far as it exceeds the price of one more token in the pass. The
drafter runs if it is expected to gain more than its own price. So drafts stop where they fail, and in large batches.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from time import perf_counter
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary, ref

from tarry.checkpoint.model import AnyModel, Model
from tarry.engine.draft_head import HeadDrafter, PreparedHead
from tarry.engine.draft_model import ModelDrafter
from tarry.engine.drafting import Draft, Guess
from tarry.engine.estimates import PassTime, Tally
from tarry.engine.sampling import Vector
from tarry.engine.sequence import Sequence
from tarry.errors import first_line
from tarry.model.decoder import Decoder
from tarry.model.draft_head import DraftHead

logger = logging.getLogger(__name__)

BINS = 10  # of the drafter's confidence
HIGHEST_CHANCE = 0.99
HORIZON = 64  # Reading a backlog must pay within this many steps.
# After this many idle steps, the drafter loses a share of its bad record. Each new try has a backlog to read.
IDLE_STEPS, FADING = 400, 0.6


class Drafter(Protocol):
    """A draft model or a draft head, as one engine runs it."""

    is_checked: bool  # whether it has seen its weights since they may have changed

    def backlog(self, draft: Draft) -> int:
        """About how many tokens it must be fed for its next guess."""

    def catch_up(self, draft: Draft) -> None:
        """It comes once for each draft, before any `logits`."""

    def logits(self, drafts: list[Draft]) -> tuple[list[Vector], int]:
        """Those of the token after each draft, and how many tokens it was fed for them."""


class Record:
    """What has been measured of a model and its drafter. It lasts as long as the model, so that each call gains."""

    def __init__(self, model: AnyModel) -> None:
        self.drafter = model.drafter and ref(model.drafter)
        # This stands for the ratio of their times, until both are measured.
        self.drafter_share = max(0.05, _size(model.drafter) / _size(model)) if model.drafter else 0
        self.pass_times, self.drafter_time = defaultdict[Hashable, PassTime](PassTime), PassTime()
        self.speed_ups = defaultdict[int, Tally](partial(Tally, 1, 4, 40))  # by the batch's rows
        self.prepared_head = list[PreparedHead]()
        self.forced, self._idle_steps = Tally(0.8, 4, 100), 0
        # By the drafter's confidence, which proved close to its chance.
        self.tallies = [Tally((nth + 0.7) / BINS, 10, 200) for nth in range(BINS)]

    def outlook(self) -> list[tuple[float, float]]:
        """For each kind of the drafter's guesses, its share of them, and its chance."""
        weights = [(tally.trials, tally.rate) for tally in self.tallies] + [(3, 0.4), (3, 0.95)]
        total = sum(weight for weight, _ in weights)
        return [(weight / total, rate) for weight, rate in weights]

    def count_step(self, is_idle: bool, trust: Tally) -> None:
        self._idle_steps = (self._idle_steps + 1) * is_idle
        if self._idle_steps >= IDLE_STEPS:
            self._idle_steps = 0
            self.drafter_time.fade(FADING)
            for tally in (trust, *self.tallies):
                tally.fade(FADING)


_records = WeakKeyDictionary[AnyModel, Record]()


class Prices:
    """Those of one step, in tokens."""

    def __init__(self, record: Record, kind: Hashable, rows: int) -> None:
        self._passes, self._drafter, self._scale = record.pass_times[kind], record.drafter_time, 1.0
        if not (self._passes.is_measured and self._drafter.is_measured):
            self._drafter, self._scale = self._passes, record.drafter_share
        self.speed_up = max(1, record.speed_ups[rows].rate)
        self._rate = self.speed_up * rows / self._passes.seconds(rows)

    def of_token(self, tokens: int) -> float:
        """Of one more token in a pass of this many."""
        return self._rate * (self._passes.seconds(tokens + 1) - self._passes.seconds(tokens))

    def of_drafter(self, tokens: int) -> float:
        return self._rate * self._scale * self._drafter.seconds(tokens)


class Speculator:
    """Drafts for one engine, and measures what came of it."""

    def __init__(self, model: AnyModel) -> None:
        record = _records.get(model)
        if record is None or (record.drafter and record.drafter()) is not model.drafter:
            record = _records[model] = Record(model)
        self._model, self._record, self._batch = model, record, list[int]()
        self._drafter: Drafter | None = None
        if isinstance(model.drafter, DraftHead):
            self._drafter = HeadDrafter(cast(Model, model), model.drafter, record.prepared_head)
        elif model.drafter:
            self._drafter = ModelDrafter(model.drafter)

    def recheck(self) -> None:
        """Call this if the drafter may have changed."""
        if self._drafter:
            self._drafter.is_checked = False

    def drafts(self, sequences: list[Sequence[Any]], kind: Hashable, joining: int) -> list[Draft]:
        """For the sequences of one pass. Passes of one `kind` take about the same time.

        The `joining` rows, whose prompts are being read, are priced in. Otherwise the drafter would read a prompt
        only to step aside.
        """
        if not isinstance(self._model, Decoder):  # A recurrent network checks a draft no faster than it decodes.
            return []
        if len(sequences) > 1 and self._model.device.type != "cpu":  # PyTorch would pad and copy every row's cache.
            return []
        drafts = [Draft(x) for x in sequences if x.options.speculates and x.fed == x.length - 1]
        if drafts:
            self._grow(drafts, sequences, kind, joining)
        return drafts

    def _grow(self, growing: list[Draft], sequences: list[Sequence[Any]], kind: Hashable, joining: int) -> None:
        """Each round offers every draft one more token, the likeliest first."""
        rows = joining + sum(len(x.rows) for x in sequences)
        size = joining + sum(len(x.rows) * (x.length - x.fed) for x in sequences)
        prices, gained, spent = Prices(self._record, kind, rows), 0.0, 0.0
        outlook, has_run = self._record.outlook() if self._drafter else [], set[Draft]()
        while growing := [draft for draft in growing if draft.has_room]:
            guesses = {draft: draft.free_guess(self._record.forced) for draft in growing}
            if self._drafter and (asking := self._worth_asking(guesses, outlook, prices, size)):
                try:
                    for draft in asking:
                        if draft not in has_run:
                            self._drafter.catch_up(draft)
                    guesses |= self._ask_drafter(self._drafter, asking, is_first=not has_run)
                except Exception as error:  # The text does not need it.
                    logger.warning("the drafter failed, so generation goes on without it: %s", first_line(error))
                    self._drafter = None
                    for draft in asking:
                        draft.sequence.draft_cache = None
                has_run.update(asking)
                spent += prices.of_drafter(len(asking))
            offers, growing = [(draft, guess) for draft, guess in guesses.items() if guess], []
            for draft, guess in sorted(offers, key=lambda pair: -pair[0].chance * pair[1].chance):
                if draft.offer(guess, price := prices.of_token(size)):
                    size, gained, spent = size + 1, gained + draft.chance, spent + price
                    growing.append(draft)
        # These are the step's expected tokens and its time, each relative to a step without drafts.
        self._record.speed_ups[rows].add(1 + gained / rows, 1 + spent / prices.speed_up / rows)
        if self._drafter and len(sequences) == 1:
            self._record.count_step(not has_run, sequences[0].trust)

    def observe(self, sequences: list[Sequence[Any]], kind: Hashable, fed: int, seconds: float) -> None:
        """A pass of `fed` tokens took these seconds."""
        if (batch := list(map(id, sequences))) != self._batch:
            self._batch = batch
            self._record.pass_times[kind].expect_jump()
        self._record.pass_times[kind].observe(fed, seconds)

    def _worth_asking(
        self,
        free: dict[Draft, Guess | None],
        outlook: list[tuple[float, float]],
        prices: Prices,
        size: int,
    ) -> list[Draft]:
        """The drafts for which to run the drafter, in one batch."""
        assert self._drafter is not None
        asking, total, alone = list[Draft](), 0.0, prices.of_drafter(1)
        for draft in sorted(free, key=lambda draft: -draft.chance):
            sequence, guess = draft.sequence, free[draft]
            price, trust = prices.of_token(size + len(asking)), sequence.trust.rate
            if price >= draft.chance or (guess and 1 - guess.chance <= alone):  # It could mend only that one's misses.
                continue
            gain = sum(share * max(0, draft.chance * min(1, trust * chance) - price) for share, chance in outlook)
            backlog = self._drafter.backlog(draft)
            reading = (prices.of_drafter(backlog) - alone) / prices.speed_up / min(HORIZON, sequence.tokens_left / 2)
            if gain - reading > prices.of_drafter(len(asking) + 1) - prices.of_drafter(len(asking)):
                asking.append(draft)
                total += gain - reading
        return asking if total > prices.of_drafter(len(asking)) else []

    def _ask_drafter(self, drafter: Drafter, drafts: list[Draft], is_first: bool) -> dict[Draft, Guess]:
        # Its first measurements come from different steps, so that one stall cannot spoil them all.
        began, is_timed = perf_counter(), is_first or self._record.drafter_time.is_measured
        (parts, fed), guesses = drafter.logits(drafts), dict[Draft, Guess]()
        for draft, logits in zip(drafts, parts, strict=True):
            if drawn := draft.draw(logits):
                token, confidence = drawn
                tally = self._record.tallies[min(int(BINS * confidence), BINS - 1)]
                chance = min(HIGHEST_CHANCE, tally.rate * draft.sequence.trust.rate)
                guesses[draft] = Guess(token, chance, "drafter", tally)
            else:
                draft.sequence.trust.add(0)
        if is_timed:
            self._record.drafter_time.observe(fed, perf_counter() - began)
        return guesses


def _size(model: AnyModel | DraftHead) -> int:
    return sum(weight.nbytes for weight in model.parameters())

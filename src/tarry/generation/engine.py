"""The generation engine: continuous batching, with chunked prefill, a prefix cache and speculative decoding.

On the native path a row's logits have the same bits in any batch and any split of its tokens. Each sequence has its
own random numbers, so it gets the same tokens alone as under load.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from tarry.checkpoint.model import AnyModel
from tarry.generation.batch import COST_INTERVAL, Batch
from tarry.generation.prefix_cache import Entry, PrefixCache, Scope
from tarry.generation.scheduler import Limits, Scheduler
from tarry.generation.sequence import Sequence
from tarry.generation.speculation import LONGEST_DRAFT, DraftCost
from tarry.model.decoder import Decoder
from tarry.model.decoding import Logits

MOST_UNFED = 2 * LONGEST_DRAFT  # A sequence with more tokens to catch up on is read as a prompt is.
ROOM_FOR_NEXT_TURN = 1 / 8  # Growing a cache copies it, so that is done after an answer and not before the next.

Kind = tuple[bool, bool]  # whether rows are at budget 1, and whether they hold their budget


class Engine:
    """Add sequences at any time, and call `step` until they have ended. One thread uses an engine."""

    def __init__(self, model: AnyModel, limits: Limits | None = None, prefix_cache: PrefixCache | None = None) -> None:
        self.model, self.prefix_cache, self.scheduler = model, prefix_cache, Scheduler(model, limits or Limits())
        self._batches = defaultdict[Kind, Batch](partial(Batch, model))
        self._draft_costs = defaultdict[Kind, DraftCost](DraftCost)
        self._has_just_prefilled = False
        self._version = prefix_cache and prefix_cache.version_of(model)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, choices: list[Sequence]) -> None:
        """Takes the choices for one prompt, which is read once."""
        if not choices[0].ending:
            choices[0].forks = choices[1:]
            self.scheduler.waiting.append(choices[0])

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """Ends these, which must be all the choices of their prompts, and frees their rows."""
        for sequence in sequences:
            sequence.ending = sequence.ending or "cancelled"
        self._retire([*self.scheduler.running, *self.scheduler.waiting])

    def step(self) -> list[Sequence]:
        """Reads a chunk of the prompts or decodes a token, in turns. Returns the sequences that may have changed."""
        for sequence in self.scheduler.preempt():
            self._leave_batches([sequence])
            sequence.cache, sequence.fed = None, 0
        for sequence in self.scheduler.admit():
            self._reuse_prefix(sequence)
        self._follow_load()
        unread = {sequence: size for sequence in self.scheduler.running if (size := _tokens_to_prefill(sequence))}
        decoding = [sequence for sequence in self.scheduler.running if sequence not in unread]
        self._has_just_prefilled = bool(unread) and not (decoding and self._has_just_prefilled)
        if self._has_just_prefilled:
            chunks = self.scheduler.next_chunks(unread, others_are_decoding=bool(decoding))
            changed = [each for sequence in chunks for each in (sequence, *sequence.forks)]
            self._run(partial(self._prefill, chunks), list(chunks))
        else:
            changed = decoding
            self._run(self._decode, decoding)
        self._retire(changed)
        return changed

    def recheck(self) -> None:
        """Call this between steps if the model may have changed."""
        for batch in self._batches.values():
            batch.recheck()
        if (
            self.prefix_cache
            and self.scheduler.waiting
            and self.prefix_cache.version_of(self.model) is not self._version
        ):
            self.prefix_cache = None

    def sum_costs(self) -> None:
        """Brings the running sequences' costs up to date."""
        for batch in self._batches.values():
            batch.sum_costs()

    def _follow_load(self) -> None:
        """Sequences that follow the load take budget 1 while enough others run at it to share each pass."""
        flexible = [sequence for sequence in self.scheduler.running if sequence.request.follows_load]
        if not flexible:
            return
        sharing = sum(x.request.follows_load or x.request.budget == 1 for x in self.scheduler.running)
        for sequence in flexible:
            rows = sequence.request.rows if self.model.budget_pays(sharing) else sequence.request.full_rows
            if rows != sequence.rows:
                self._leave_batches([sequence])
                sequence.rows = rows

    def _run(self, call: Callable[[list[Sequence]], None], sequences: list[Sequence]) -> None:
        """A call that raises leaves the cache as it was, so each sequence can try again alone."""
        groups = defaultdict[Kind, list[Sequence]](list)
        for sequence in sequences:
            groups[self._kind(sequence)].append(sequence)
        for group in groups.values():
            try:
                call(group)
            except Exception as error:
                if len(group) == 1:
                    group[0].fail(error)
                else:
                    for sequence in group:
                        self._run(call, [sequence])

    def _kind(self, sequence: Sequence) -> Kind:
        """Each kind has its own calls. In a mixed call, rows run other instructions than alone, and round otherwise."""
        request = sequence.request
        row = (request.prompt_rows if sequence.fed < len(sequence.prompt) else sequence.rows)[0]
        return row.budget == 1 or self.model.budget_range[0] == 1, row.hold

    def _prefill(self, chunks: dict[Sequence, int], sequences: list[Sequence]) -> None:
        self._leave_batches(sequences)
        batch, scores = Batch(self.model), sequences[0].request.scores_prompt
        ends_prompt = any(not x.token_ids and x.fed + chunks[x] == len(x.prompt) for x in sequences)
        try:
            for sequence in sequences:
                batch.join(sequence)
            rows = [sequence.unfed[: chunks[sequence]] for sequence in batch.owners()]
            logits = batch.feed(rows, "all" if scores else "last" if ends_prompt else "none")
            parts = batch.by_sequence(logits, [chunks[x] if scores else 1 for x in sequences]) if len(logits) else []
        finally:
            batch.leave(sequences)
        for index, sequence in enumerate(sequences):
            start, sequence.fed = sequence.fed, sequence.fed + chunks[sequence]
            sequence.decodes_as_prompt &= start < len(sequence.prompt) or sequence.rows == sequence.request.prompt_rows
            try:
                if scores:
                    sequence.score_prompt(parts[index][:, 0], start)
                if sequence.fed == sequence.length:
                    self._start_choices(sequence, parts[index][-1])
            except Exception as error:  # The tokens are in the cache by now, so the call cannot be repeated.
                sequence.fail(error)

    def _start_choices(self, first: Sequence, logits: Logits) -> None:
        """Samples the first token of each choice of a prompt that has just been read."""
        if self.prefix_cache and first.cache.is_recurrent:  # The state at the prompt's end is about to be overwritten.
            self._keep_prefix(first, first.cache.clone())
        for fork in first.forks:
            fork.prompt_logprobs, fork.uses_seed = first.prompt_logprobs, first.uses_seed
        choices = [first, *first.forks]
        for fork in self.scheduler.fork(first):
            fork.cache, fork.fed = first.cache.clone(), first.fed
        for choice in choices:
            choice.advance(logits)

    def _decode(self, sequences: list[Sequence]) -> None:
        key = self._kind(sequences[0])
        batch, cost = self._batches[key], self._draft_costs[key]
        is_steady = set(batch.sequences) == set(sequences)
        if not is_steady:
            batch.leave(set(batch.sequences) - set(sequences))
            for sequence in [sequence for sequence in sequences if sequence not in batch.sequences]:
                batch.join(sequence)
        start, drafts = time.perf_counter(), self._drafts(batch, cost(len(batch.rows)))
        fed = {sequence: sequence.unfed + drafts.get(sequence, []) for sequence in batch.sequences}
        rows = [fed[sequence] for sequence in batch.owners()]
        if drafts:
            batch.cache.mark()
        ids = [token for row in rows for token in row]
        logits = batch.decode(ids, list(map(len, rows)) if len(ids) > len(rows) else None)
        if is_steady:  # The first step of a batch also prepares the later ones.
            cost.observe(len(rows), len(ids) - len(rows), time.perf_counter() - start)

        rejected = {}
        for sequence, part in zip(fed, batch.by_sequence(logits, list(map(len, fed.values()))), strict=True):
            draft = drafts.get(sequence, [])
            rejected[sequence] = len(draft) - _verify(sequence, draft, part[-1 - len(draft) :])
        if drafts:
            if batch.cache.is_recurrent:  # Replaying a state rounds differently, so the accepted tokens are fed again.
                rejected = {sequence: count and len(fed[sequence]) for sequence, count in rejected.items()}
            batch.cache.rewind([rejected[sequence] for sequence in batch.owners()])
            if batch.cache.is_recurrent:
                batch.cache.unmark()
        for sequence, tokens in fed.items():
            sequence.fed += len(tokens) - rejected[sequence]
            sequence.decodes_as_prompt &= sequence.rows == sequence.request.prompt_rows
        batch.sum_costs(at_least=COST_INTERVAL)

    def _drafts(self, batch: Batch, cost: float) -> dict[Sequence, list[int]]:
        if not isinstance(self.model, Decoder):  # A recurrent network checks a draft no faster than it decodes.
            return {}
        if self.model.device.type != "cpu" and len(batch.rows) > 1:  # PyTorch would pad and copy every row's cache.
            return {}
        cost *= 2 if batch.cache.is_recurrent else 1  # After a wrong draft, its rows feed some tokens twice.
        return {sequence: draft for sequence in batch.sequences if (draft := sequence.draft(cost))}

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """The last token is always fed, since its logits are needed."""
        request = sequence.request
        if self.prefix_cache is None or request.scores_prompt:
            return
        if found := self.prefix_cache.take(self._scope(sequence), request.prompt_rows, sequence.prompt[:-1]):
            sequence.cache, sequence.fed, sequence.uses_seed = found
            sequence.reused_tokens = sequence.reused_tokens or sequence.fed

    def _retire(self, sequences: list[Sequence]) -> None:
        for sequence in [sequence for sequence in sequences if sequence.ending]:
            self._leave_batches([sequence])
            self.scheduler.remove(sequence)
            if self.prefix_cache and sequence.fed and not sequence.error and sequence.cache is not None:
                self._keep_prefix(sequence, sequence.cache)
            sequence.cache = sequence.lookup = None

    def _keep_prefix(self, sequence: Sequence, cache: Any) -> None:
        """New tokens are kept only if reading them in a prompt would give the same cache."""
        request, length = sequence.request, sequence.fed
        if not sequence.decodes_as_prompt and length > len(sequence.prompt):
            if cache.is_recurrent:
                return
            length = len(sequence.prompt)
            cache.prefix(length, in_place=True)
        if isinstance(self.model, Decoder):
            cache.unmark()
            cache.make_room(ROOM_FOR_NEXT_TURN)
        ids = np.array([*sequence.prompt, *sequence.token_ids][:length])
        prompt_length = min(length, len(sequence.prompt))
        assert self.prefix_cache is not None
        lengths, size = (prompt_length, sequence.fed), cache.allocated_bytes
        self.prefix_cache.put(
            Entry(self._scope(sequence), request.prompt_rows, sequence.uses_seed, ids, *lengths, cache, size)
        )

    def _scope(self, sequence: Sequence) -> Scope:
        return Scope(self._version, sequence.request.sampling.cache_salt)

    def _leave_batches(self, sequences: list[Sequence]) -> None:
        for batch in self._batches.values():
            batch.leave(sequences)


def _tokens_to_prefill(sequence: Sequence) -> int:
    """The tokens to read before it can decode: its prompt, and after a preemption the tokens that it had."""
    if sequence.fed < len(sequence.prompt):
        return len(sequence.prompt) - sequence.fed
    behind = sequence.length - 1 - sequence.fed
    return behind if behind > MOST_UNFED else 0


def _verify(sequence: Sequence, draft: list[int], logits: np.ndarray) -> int:
    """Samples from logits [1 + draft, rows, vocabulary] while the draft is right. Returns how much of it was."""
    accepted = 0
    sequence.advance(logits[0])
    while accepted < len(draft) and not sequence.ending and sequence.token_ids[-1] == draft[accepted]:
        accepted += 1
        sequence.advance(logits[accepted])
    sequence.drafted_tokens += len(draft)
    sequence.accepted_tokens += accepted
    return accepted

"""Syntactic Ordered Memory (Shen et al., arXiv 2011.07960), reconstructed from its abstract.

A language model that parses as it reads, with the memory of `ordered_memory.py`. It first guesses the slot at which the
next token will attach, and then predicts that token from the subtrees which that would leave on the stack.

    y_t = argmax p_t                                        updates M and G, as a one-hot p
    q_t = softmax over slots i ≥ y_t - 1 of v · ReLU(W G[i])
    z = argmax q_t
    h_t = GRU over M[N], …, M[z+1], G[z], from the context vector
    loss = NLL(x_{t+1} | h_t) + CE(p_t, target_t) + CE(q_t, target_{t+1})

The stack empties after each sentence, whose root updates the context vector. If token t starts a right child whose left
sibling starts at j, and a sentence's first token has y = N + 1, then

    target_t = max(y_j - 1, y_{j+1}, …, y_{t-1}, 1)

With the dynamic oracle the parser follows its own choices y in training, and so learns to recover from mistakes. With
the static oracle it follows the targets. Hard choices pass no gradient, so a model that has no trees to learn from
keeps p soft, and takes the mean of h under q.
"""

from typing import ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from tarry.model.plain.network import ConstituencyParser, Losses, PlainConfig, Targets
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Unused, unused_if
from tarry.structure.ordered_memory import Memory, MemorySettings, log_mask
from tarry.structure.trees import split_at_gaps


class SomSettings(MemorySettings):
    oracle: Literal["dynamic", "static"] = "dynamic"
    """On data with trees, whether the parser follows its own choices in training, or the true ones."""
    word_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Of the embeddings, and before the head."""

    only_in_training = frozenset({"oracle", "word_dropout"})


def oracle(slots: Tensor, left_length: Tensor) -> Tensor:
    """The next token's target [rows], given the slots y [rows, time] of those before it. Slots count from 0 here."""
    time = slots.shape[1]
    # A constituent may have begun before the row did.
    offsets = torch.arange(time, device=slots.device) - (time - left_length).clamp(min=0)[:, None]
    return (slots - (offsets == 0).long()).masked_fill(offsets < 0, 0).amax(1).clamp(min=0)


class Reading(NamedTuple):
    """Each has the tokens as its first dimension."""

    memory: Tensor
    candidates: Tensor
    context: Tensor
    p_logits: Tensor
    slots: Tensor  # y, from 0; N for a sentence's first token
    q_logits: Tensor


class Som(ConstituencyParser):
    """SOM-style language model: an incremental parser guides each prediction, and learns from a dynamic oracle."""

    name = "som"
    source = "arXiv 2011.07960"
    settings_type = SomSettings
    learns_from_trees = True
    text_defaults: ClassVar = {"width": 64, "context": 64, "tokenizer": "words", "batch_size": 32, "word_dropout": 0.2}
    task_defaults: ClassVar = {"width": 64, "context": 64, "batch_size": 64}
    spans = staticmethod(split_at_gaps)

    @classmethod
    def unused_on_data(cls, config: PlainConfig) -> Unused:
        return unused_if(not config.inputs.has_trees, "oracle", because="on data without trees")

    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        width, vocab_size = config.shape.width, config.shape.vocab_size
        self.is_hard, self.slots = config.inputs.has_trees, self.settings.slots
        self.sentence_end_id = -1 if config.inputs.sentence_end_id is None else config.inputs.sentence_end_id
        self.embedding = nn.Embedding(vocab_size, width)
        self.memory = Memory(width, self.settings)
        self.guess = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
        self.predictor, self.summary = nn.GRUCell(width, width), nn.GRUCell(width, width)
        self.dropout = nn.Dropout(self.settings.word_dropout)
        self.output = nn.Linear(width, width)
        self.head = nn.Linear(width, vocab_size)
        self.head.weight = nn.init.uniform_(self.embedding.weight, -0.1, 0.1)

    def initial_state(self, rows: int) -> State:
        """The memory's state, and the context vector."""
        return *self.memory.initial_state(rows), self.head.weight.new_zeros(rows, self.memory.width)

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        reading, state = self.read(tokens, state)
        return self.predict(reading), state

    def read(self, tokens: Packed, state: State, forced_slots: Tensor | None = None) -> tuple[Reading, State]:
        def step(state: State, x: Tensor, query: Tensor, is_end: Tensor, *forced: Tensor) -> tuple[list[Tensor], State]:
            memory, candidates, p, has_begun, context = state
            logits = self.memory.slot_logits(query, candidates, p)
            y = forced[0].clamp(max=self.slots - 1) if forced else logits.argmax(1)
            p = (F.one_hot(y, self.slots) if self.is_hard else logits.softmax(1)) * has_begun
            memory, candidates = self.memory.update(x, memory, candidates, p)
            y, goes_on = y.where(has_begun[:, 0] > 0, self.slots), 1 - is_end
            if is_end.any():
                context = torch.lerp(context, self.summary(candidates[:, -1], context), is_end)
            p = p * goes_on
            return [memory, candidates, context, logits, y, p], (memory, candidates, p, goes_on, context)

        x, query = self.memory.project(self.dropout(self.embedding(tokens.ids)))
        is_end = (tokens.ids == self.sentence_end_id)[:, None].to(x.dtype)
        forced = [] if forced_slots is None else [forced_slots]
        (memory, candidates, context, logits, y, p), state = tokens.scan(step, state, x, query, is_end, *forced)
        return Reading(memory, candidates, context, logits, y, self.guess(candidates)[..., 0] + log_mask(p)), state

    def predict(self, reading: Reading) -> Tensor:
        """No later state depends on h, so all tokens are computed together, one slot at a time from the bottom."""
        logits = reading.q_logits
        q = F.one_hot(logits.argmax(1), self.slots).to(logits.dtype) if self.is_hard else logits.softmax(1)
        reaches = q.cumsum(1) > 0  # whether z can be this slot, or one above it
        memory, candidates = reading.memory.unbind(1), reading.candidates.unbind(1)
        h, below = torch.zeros_like(reading.context), reading.context
        for slot in reversed(range(self.slots)):
            stop = q[:, slot].nonzero()[:, 0]
            h = h.index_add(0, stop, q[stop, slot, None] * self.predictor(candidates[slot][stop], below[stop]))
            if not slot or not len(go_on := reaches[:, slot - 1].nonzero()[:, 0]):
                break
            below = below.index_copy(0, go_on, self.predictor(memory[slot][go_on], below[go_on]))
        return self.dropout(self.output(h))

    def losses(self, tokens: Packed, targets: Targets) -> Losses:
        if targets.left_lengths is None:
            return super().losses(tokens, targets)
        left_lengths, state = tokens.to_rows(targets.left_lengths), self.initial_state(tokens.shape[0])
        is_static = self.settings.oracle == "static"
        forced = tokens.from_rows(self.static_slots(left_lengths)) if is_static else None
        reading = self.read(tokens, state, forced)[0]

        y, p_logits, q_logits = map(tokens.to_rows, (reading.slots, reading.p_logits, reading.q_logits))
        true_slots = torch.zeros_like(y)
        for t in range(1, y.shape[1]):
            true_slots[:, t] = oracle(y[:, :t], left_lengths[:, t])
        attaches = left_lengths[:, 1:] > 0
        true_slots = true_slots[:, 1:][attaches]
        auxiliary = {
            name: (1.0, F.cross_entropy(logits[attaches], true_slots, reduction="sum") / max(1, len(true_slots)))
            for name, logits in (("parser", p_logits[:, 1:]), ("guess", q_logits[:, :-1]))
        }
        return Losses(self.cross_entropy(self.predict(reading), targets), auxiliary)

    def static_slots(self, left_lengths: Tensor) -> Tensor:
        """[rows, time]: the slots of a parser that makes no mistake."""
        slots = torch.full_like(left_lengths, self.slots)
        for t in range(1, slots.shape[1]):
            slots[:, t] = oracle(slots[:, :t], left_lengths[:, t]).where(left_lengths[:, t] > 0, self.slots)
        return slots

    def split_scores(self, tokens: Packed) -> dict[str, Tensor]:
        """p has seen the token that it attaches, and q has not."""
        reading = self.read(tokens, self.initial_state(tokens.shape[0]))[0]
        guesses = tokens.to_rows(reading.q_logits.argmax(1)).roll(1, dims=1)
        return {"look-ahead": reading.slots, "no-look-ahead": tokens.from_rows(guesses)}

    def macs_per_token(self) -> int:
        """With every slot in use."""
        return self.memory.macs_per_token() + self.memory.width**2 * (1 + self.slots * (7 if self.is_hard else 13))

"""Ordered Memory (Shen et al., arXiv 1910.13466): a shift-reduce parser whose choices are soft.

The state is a memory M and candidates G, each of N slots, and a distribution p over the slots. Slot N is the bottom of
the stack, and G[i] is what reducing everything down to slot i would give. For a token, with x = LN(W x_t):

    s_i = v · ReLU(LN(W_q x) + LN(W_k G[i])) / √D
    m_i = p_1 + … + p_{i+1},  m_N = 1                       the stack deepens by one slot at most
    p_i = m_i exp(s_i) / Σ_j m_j exp(s_j)
    up_i = Σ_{j ≤ i} p_j,  down_i = Σ_{j ≥ i} p_j
    M[i] = (1 - down_i) M[i] + down_i G[i]                  commits the reductions
    G[i] = (1 - up_i) x + up_i cell(G[i-1], M[i])           for i = 1 … N in turn, from G[0] = x

    cell(a, b) = LN(σ(g_1) a + σ(g_2) b + σ(g_3) u),  (g_1, g_2, g_3, u) = W_2 ReLU(W_1 [a; b])

The output is G[N]. A first token has p = 0, and so fills every G[i].
"""

from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from tarry.model.plain.network import ConstituencyParser, PlainConfig
from tarry.model.plain.sequences import Packed, State
from tarry.settings import Settings
from tarry.structure.trees import split_at_gaps

MIN_MASK = 1e-5  # A slot with a smaller m is out of reach.


class MemorySettings(Settings):
    slots: int = Field(default=10, ge=2, le=256)
    """The depth of the stack, which limits how far constituents nest to the right."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Before each linear map of the scorer and the cell."""

    only_in_training = frozenset({"dropout"})


def log_mask(p: Tensor) -> Tensor:
    """log m, from the last p [..., slots]."""
    m = F.pad(p.cumsum(-1)[..., 1:], (0, 1), value=1.0)
    return m.clamp(min=MIN_MASK).log().masked_fill(m < MIN_MASK, -torch.inf)


class Memory(nn.Module):
    def __init__(self, width: int, settings: MemorySettings) -> None:
        super().__init__()
        self.width, self.slots, self.dropout = width, settings.slots, settings.dropout
        self.input, self.norm = nn.Linear(width, width), nn.LayerNorm(width)  # The input and the cell share the norm.
        self.query = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.key = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.score = nn.Linear(width, 1, bias=False)  # A bias would cancel in the softmax.
        self.hidden, self.gates = nn.Linear(2 * width, 4 * width), nn.Linear(4 * width, 4 * width)

    def initial_state(self, rows: int) -> State:
        """M, G, p, and whether a token has been read."""
        zeros = self.input.weight.new_zeros
        return *zeros(2, rows, self.slots, self.width), zeros(rows, self.slots), zeros(rows, 1)

    def project(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """x and LN(W_q x), which do not depend on the state."""
        x = self.norm(self.input(embeddings))
        return x, self.query(self._drop(x))

    def slot_logits(self, query: Tensor, candidates: Tensor, p: Tensor) -> Tensor:
        """s + log m, whose softmax is the next p."""
        features = (query[:, None] + self.key(self._drop(candidates))).relu()
        return self.score(self._drop(features))[..., 0] * self.width**-0.5 + log_mask(p)

    def update(self, x: Tensor, memory: Tensor, candidates: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
        """The next M and G [rows, slots, width]."""
        up = p.cumsum(1)
        down = up[:, -1:] - up + p
        memory = torch.lerp(memory, candidates, down[..., None])
        unused = int((up == 0).all(0).sum())  # Above the deepest stack of the batch, G[i] is x.
        reduced = [x] * (1 + unused)
        for left, share in zip(memory[:, unused:].unbind(1), up[:, unused:, None].unbind(1), strict=True):
            reduced.append(torch.lerp(x, self.cell(reduced[-1], left), share))
        return memory, torch.stack(reduced[1:], 1)

    def cell(self, right: Tensor, left: Tensor) -> Tensor:
        hidden = self.hidden(self._drop(torch.cat([right, left], 1))).relu()
        gates, u = self.gates(self._drop(hidden)).split([3 * self.width, self.width], 1)
        g1, g2, g3 = gates.sigmoid().chunk(3, 1)
        return self.norm(torch.addcmul(torch.addcmul(g1 * right, g2, left), g3, u))

    def macs_per_token(self) -> int:
        """With every slot in use."""
        return self.width**2 * (2 + 25 * self.slots)

    def _drop(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class OrderedMemory(ConstituencyParser):
    """Ordered Memory: an encoder that composes its input along a tree, which it learns from labels alone."""

    name = "ordered-memory"
    source = "arXiv 1910.13466"
    settings_type = MemorySettings
    is_encoder = True
    task_defaults: ClassVar = {"width": 64, "context": 64, "batch_size": 128, "learning_rate": 0.01}
    paper_defaults: ClassVar = {"width": 128, "slots": 21, "dropout": 0.1, "batch_size": 128}
    spans = staticmethod(split_at_gaps)

    def __init__(self, config: PlainConfig) -> None:
        super().__init__(config)
        self.output_width = config.shape.width
        self.embedding = nn.Embedding(config.shape.vocab_size, config.shape.width)
        self.memory = Memory(config.shape.width, self.settings)

    def initial_state(self, rows: int) -> State:
        return self.memory.initial_state(rows)

    def forward(self, tokens: Packed, state: State, keys: Tensor | None = None) -> tuple[Tensor, State]:
        (roots, _), state = self.read(tokens, state)
        return roots, state

    def read(self, tokens: Packed, state: State) -> tuple[list[Tensor], State]:
        """Returns G[N] and p at each token."""

        def step(state: State, x: Tensor, query: Tensor) -> tuple[list[Tensor], State]:
            memory, candidates, p, has_begun = state
            p = self.memory.slot_logits(query, candidates, p).softmax(1) * has_begun
            memory, candidates = self.memory.update(x, memory, candidates, p)
            return [candidates[:, -1], p], (memory, candidates, p, torch.ones_like(has_begun))

        return tokens.scan(step, state, *self.memory.project(self.embedding(tokens.ids)))

    def split_scores(self, tokens: Packed) -> dict[str, Tensor]:
        return {"slots": self.read(tokens, self.initial_state(tokens.shape[0]))[0][1].argmax(1)}

    def macs_per_token(self) -> int:
        return self.memory.macs_per_token()

"""The one decoder. It never asks which methods it holds."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Literal, cast

import torch
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.kernels.formulas import uniform_hash
from tarry.model.config import ModelConfig
from tarry.model.core.attention import Rotary
from tarry.model.core.block import Block, FeedForward, Part, Pathway
from tarry.model.core.cache import Cache
from tarry.model.core.context import SKIP_NOTHING, ForwardContext, Hook, Policy, Readout
from tarry.model.core.layers import Embedding, Linear
from tarry.model.core.tokens import Layout, Tokens
from tarry.model.core.trace import Cost, Measure, Trace, means_by_part
from tarry.model.core.weights import storage_name
from tarry.model.depth.base import Dense, Depth
from tarry.model.feedforward.swiglu import SwiGLU
from tarry.model.mixers.softmax import SoftmaxAttention
from tarry.model.native.runner import NativeRunner
from tarry.model.output import Output
from tarry.model.padding import checked_inputs, last_real, repeat_positions, unpack
from tarry.progress import progress_bar
from tarry.settings import Settings

Logits = Literal["all", "last", "none"]
Routing = Literal["causal", "teacher"]


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        """The large weights are left unset: `build` draws them and `load` reads them."""
        super().__init__()
        self.config = config
        shape = config.shape
        pathway, pathway_settings = config.part(Pathway, Pathway)
        mixers = config.mixers()
        ffn, ffn_settings = config.part(FeedForward, SwiGLU)
        depth, depth_settings = config.part(Depth, Dense)

        self.embedding = Embedding(shape.vocab_size, shape.width)
        self.rotary = Rotary(shape)
        self.blocks = nn.ModuleList()
        for layer, own in enumerate(pathway.for_stack(shape, pathway_settings, depth.stack(shape, depth_settings))):
            mixer, mixer_settings = mixers.get(layer, (SoftmaxAttention, Settings()))
            ffn_shape = shape.model_copy(update={"ffn_width": own.ffn_width or shape.ffn_width})
            parts = mixer(shape, mixer_settings, layer), ffn(ffn_shape, ffn_settings, layer)
            self.blocks.append(Block(shape, layer, own, *parts))
        self.norm = nn.RMSNorm(shape.width, shape.norm_eps)
        self.head = Linear(shape.width, shape.vocab_size)
        if shape.tied:
            self.head.weight = self.embedding.weight
        self.depth = depth(shape, depth_settings, self.block_list())

        self.activation_checkpointing = False
        self.native = NativeRunner()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        budget: float | None = None,
        cache: Cache | None = None,
        logits: Logits = "all",
        *,
        hold: bool = False,
        seed: int = 0,
        routing: Routing | None = None,
        tap: Hook | None = None,
    ) -> Output:
        """Run input_ids [batch, time]; `attention_mask` is 0 at padding, which may be anywhere.

        With a cache, pass only the new tokens and their mask. Routing is causal, except in training
        mode with no budget and no cache: there it is the teacher's, which may see the future.
        `hold` steers the thresholds, causally, so that each row realises the budget on any text.
        `tap` is shown the gates and latents that methods expose, and may replace them.
        """
        if logits not in ("all", "last", "none"):
            raise TarryError(f"logits cannot be {logits!r}; choose all, last or none")
        input_ids, mask = checked_inputs(input_ids, attention_mask, len(self.embedding.weight), self.device)
        teacher = self._is_teacher(routing, unconstrained=budget is None and cache is None and not hold)
        policy, seed = SKIP_NOTHING if teacher else self.depth.policy(budget, hold), seed % 2**32
        if cache is not None:
            cache.admit(self.config, len(input_ids))

        places = self.depth.positions_per_token
        spread = repeat_positions(input_ids, mask, places)
        native = None if teacher or tap else self.native.run(self, *spread, policy, cache, seed)
        packed, trace = native or self.run_pytorch(*spread, policy, cache, teacher, seed, tap)
        if places > 1:
            packed, trace.positions_per_token = packed[places - 1 :: places].contiguous(), places

        hidden = unpack(packed, input_ids, mask)
        scores, scored = None, 0
        if logits == "all":
            scores, scored = unpack(self.head(packed), input_ids, mask), len(packed)
        elif logits == "last":
            scores, scored = self.head(last_real(hidden, mask)), len(hidden)
        fixed_cost = Cost(
            tokens=len(packed),
            head_macs=scored * self.head.in_features * self.head.out_features,
            full_macs=len(packed) * self.depth.full_macs,
        )
        return Output(scores, hidden, trace, "native" if native else "pytorch", fixed_cost)

    def run_packed(self, ids: Tensor, layout: Layout, ctx: ForwardContext) -> Tensor:
        """ids [tokens] -> final hidden states [tokens, width]. Native decoding is a recording of this."""
        ctx = replace(ctx, final=Readout(self.norm, self.head))
        blocks = self.block_list()
        return self.norm(blocks[-1].pathway.leave(self.depth(self.embed(ids, layout), blocks, ctx)))

    def embed(self, ids: Tensor, layout: Layout) -> Tokens:
        hidden = self.depth.enter(self.embedding(ids).to(self.norm.weight.dtype), layout)
        tokens = Tokens(hidden, layout, {"rotation": self.rotary(layout.position)})
        return self.block_list()[0].pathway.enter(tokens)

    def run_pytorch(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        policy: Policy,
        cache: Cache | None = None,
        teacher: bool = False,
        seed: int = 0,
        tap: Hook | None = None,
        fitting: bool = False,
    ) -> tuple[Tensor, Trace]:
        start = None if cache is None else torch.tensor(cache.lengths, device=self.device)
        layout = Layout.of(input_ids, mask, start)
        trace = Trace((input_ids.shape[0], input_ids.shape[1]))
        if layout.size == 0:
            return self.norm.weight.new_zeros(0, self.config.shape.width), trace
        if mask is not None:
            trace.rows = (layout.counts > 0).sum()
        recompute = self.activation_checkpointing and torch.is_grad_enabled() and cache is None
        ids = input_ids.flatten()[layout.origin]
        # From the row's own tokens, so that it does not matter how a batch is split.
        row_keys = layout.to_rows(uniform_hash(ids + 65_537 * layout.position, 0, 0)).sum(1) if teacher else None
        ctx = ForwardContext(
            trace, policy, cache, teacher, seed, recompute, row_keys=row_keys, tap=tap, fitting=fitting
        )
        packed = self.run_packed(ids, layout, ctx)
        if cache is not None:
            cache.lengths += layout.counts.cpu().numpy()
        return packed, trace

    def new_cache(self) -> Cache:
        return Cache(self.config)

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def weights(self) -> str:
        """How the matrices are stored: float32, bfloat16 or int8."""
        return storage_name(self.embedding.weight.dtype)

    @property
    def is_calibrated(self) -> bool:
        """Whether every budget in `budget_range` can be asked for."""
        return self.depth.is_calibrated

    @property
    def budget_range(self) -> tuple[float, float]:
        """The lowest and the highest budget that a call may ask for."""
        return self.depth.lowest_budget, 1.0

    @property
    def default_budget(self) -> float | None:
        """What `budget=None` asks for; None where that is the method's own rule."""
        return self.depth.default_budget

    @default_budget.setter
    def default_budget(self, budget: float | None) -> None:
        self.depth.set_default_budget(budget)

    def block_list(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def parts(self) -> Iterator[Part]:
        return (module for module in self.modules() if isinstance(module, Part))

    @torch.no_grad()
    def after_step(self, done: int, total: int, measures: Iterable[Measure] = ()) -> None:
        """Call after each optimiser step, so that schedules advance. Controllers need the step's `trace.measures`."""
        observed = means_by_part(measures)
        for part in self.parts():
            if part in observed:
                part.observe(done, observed[part])
            part.after_step(done, total)

    def _is_teacher(self, routing: Routing | None, unconstrained: bool) -> bool:
        if routing not in (None, "causal", "teacher"):
            raise TarryError(f"routing cannot be {routing!r}; choose causal or teacher")
        if routing == "teacher" and not unconstrained:
            raise TarryError("teacher routing ranks whole rows at the trained capacity; give it no budget or cache")
        return routing == "teacher" or (routing is None and self.training and unconstrained)


@torch.no_grad()
def calibrate(
    model: Decoder, input_ids: Tensor, attention_mask: Tensor | None = None, *, progress: bool = False
) -> None:
    """Set the thresholds for every reachable budget, from held-out text [batch, time].

    A few thousand tokens from many documents are enough. They pass through each layer together.
    """
    input_ids, mask = checked_inputs(input_ids, attention_mask, len(model.embedding.weight), model.device)
    if mask is not None and not mask.any():
        raise TarryError("the calibration text is all padding; give it some real tokens")
    passes, done = model.depth.calibration_passes, count(1)
    with progress_bar("calibrating", passes, show=progress and passes > 0) as advance:

        def run(policy: Policy) -> None:
            model.run_pytorch(input_ids, mask, policy)
            advance(next(done), "")

        model.depth.calibrate(run)

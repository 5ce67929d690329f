"""The frame of every method in which a token either runs a block or skips it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, cast

import torch.nn.functional as F
from pydantic import Field, PositiveFloat, field_validator
from torch import Tensor, nn

from tarry.errors import TarryError
from tarry.model.core.block import Block, ParameterGroup, Part
from tarry.model.core.context import ForwardContext, Policy
from tarry.model.core.layers import Linear
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Layout, Tokens, select
from tarry.model.depth.base import Depth
from tarry.model.depth.thresholds import Array, Scores, ThresholdTable, calibration_table, halting_table
from tarry.settings import Settings

Placement = Literal["alternate", "all"] | tuple[int, ...]


class RoutedLayerSettings(Settings):
    routed_layers: Placement = "alternate"
    """Which layers may be skipped: alternate (1, 3, 5, ...), all, or a list that counts from 0."""
    router_learning_rate: PositiveFloat | None = None
    """Peak AdamW rate of the routers: 0.001 on a pretrained model, 0.01 from scratch."""

    @field_validator("routed_layers", mode="before")
    @classmethod
    def _layers_or_pattern(cls, value: Any) -> Any:
        listed = isinstance(value, list | tuple) and all(type(layer) is int and layer >= 0 for layer in value)
        if not listed and value not in ("alternate", "all"):
            raise ValueError("write alternate, all, or a list such as [1, 3]")
        return value

    def layers(self, shape: Shape) -> list[int]:
        if self.routed_layers == "alternate":
            return list(range(1, shape.layers, 2))
        return list(range(shape.layers)) if self.routed_layers == "all" else sorted(set(self.routed_layers))


class RouterSettings(RoutedLayerSettings):
    capacity: float = Field(default=0.5, gt=0, le=1)
    """The share of each row's tokens that a routed layer runs in training."""


class RoutedLayer(Part):
    """One router with its decision. `forward` gets the `span` blocks that end with the routed one."""

    span: ClassVar[int] = 1
    default_threshold = 0.0  # the method's rule before calibration
    macs: int  # what deciding costs each token, under causal routing

    def __init__(self, shape: Shape, settings: Any, number: int) -> None:
        super().__init__()
        self.settings = settings
        self.number = number  # among the model's routers, in the order in which they run

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        raise NotImplementedError

    def choose(self, score: Tensor, layout: Layout, ctx: ForwardContext) -> Layout:
        """The causal decision, which prefill, decoding and scoring share."""
        admitted = ctx.policy.admits(self.number, score, layout, ctx)
        ctx.record(layout, score=score, selected=admitted)
        return select(admitted, layout)

    def teach(self, logit: Tensor, chosen: Layout, layout: Layout, ctx: ForwardContext, weight: float) -> None:
        """Train a causal logit [tokens] to foresee the choice of a teacher that saw the whole row."""
        selected = layout.membership(chosen)
        loss = F.binary_cross_entropy_with_logits(logit.float(), selected, reduction="none")
        ctx.add_aux_loss("causal", weight, layout, loss)
        ctx.record(layout, score=logit, selected=selected, foreseen=logit >= self.default_threshold)


class CausalRouter(Part):
    """Foresees the teacher's choice. Its input is detached, so it never changes the language model."""

    def __init__(self, inputs: int, shape: Shape, settings: RoutedLayerSettings, outputs: int = 1) -> None:
        super().__init__()
        self.learning_rate = settings.router_learning_rate
        self.hidden = Linear(inputs, max(1, shape.width // 4), bias=True)
        self.output = Linear(max(1, shape.width // 4), outputs, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, inputs] -> logits [tokens, outputs]."""
        return self.output(F.gelu(self.hidden(x.detach()))).float()

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("causal_router", list(self.parameters()), self.learning_rate)]


class BudgetedDepth(Depth):
    """A depth method whose budget is set by thresholds on scores."""

    dial: ThresholdTable
    calibration_passes = 9
    fallback_budget: ClassVar[float | None] = None  # while no default is set; None is the method's own rule

    @property
    def lowest_budget(self) -> float:
        return min(1.0, self.dial.lowest)

    @property
    def is_calibrated(self) -> bool:
        return bool(self.dial.calibrated)

    @property
    def default_budget(self) -> float | None:
        return self.dial.default_budget or self.fallback_budget

    def set_default_budget(self, budget: float | None) -> None:
        self.policy(budget)  # refuses what a call would
        self.dial.default.fill_(budget or 0)

    def policy(self, budget: float | None, hold: bool = False) -> Policy:
        return self.dial.policy(self.default_budget if budget is None else budget, hold)

    def after_step(self, done: int, total: int) -> None:
        self.dial.forget()


class HaltingDepth(BudgetedDepth):
    """A token that one router stops never meets the later ones. All share one threshold."""

    calibration_passes = 7

    def calibrate(self, run: Callable[[Policy], None]) -> None:
        self.dial.calibrate(partial(halting_table, run, self.dial.savings, self.calibration_passes))


class PlacedDepth(BudgetedDepth):
    """Each router stands before a layer of its own."""

    @classmethod
    def check(cls, shape: Shape, settings: Settings) -> None:
        layers = cast(RoutedLayerSettings, settings).layers(shape)
        if not layers or layers[-1] >= shape.layers:
            raise TarryError(
                f"{cls.name} cannot route layers {layers} of a model with {shape.layers}; "
                f"set routed_layers to some of 0 to {shape.layers - 1}"
            )

    def allot(self, budgets: Array, scores: Scores) -> Array:
        """[budgets, routers]: the share of tokens that each router admits."""
        return self.dial.equal_rates(budgets, scores)

    def calibrate(self, run: Callable[[Policy], None]) -> None:
        self.dial.calibrate(
            partial(calibration_table, run, self.allot, len(self.dial.savings), self.calibration_passes)
        )


class RoutedDepth(PlacedDepth):
    layer_type: ClassVar[type[RoutedLayer]]

    def __init__(self, shape: Shape, settings: Any, blocks: Sequence[Block]) -> None:
        super().__init__(shape, settings, blocks)
        self.settings = settings
        routes = {layer: self.make_route(shape, number) for number, layer in enumerate(settings.layers(shape))}
        self.routes = nn.ModuleDict({str(layer): route for layer, route in routes.items()})
        self.dial = ThresholdTable(
            savings=[blocks[layer].macs / self.full_macs for layer in routes],
            ceiling=1 + sum(route.macs for route in routes.values()) / self.full_macs,
            default_threshold=next(iter(routes.values())).default_threshold,
        )

    def make_route(self, shape: Shape, number: int) -> RoutedLayer:
        return self.layer_type(shape, self.settings, number)

    def forward(self, tokens: Tokens, blocks: Sequence[Block], ctx: ForwardContext) -> Tokens:
        done = 0
        for name, route in self.routes.items():
            layer = int(name)
            first = layer + 1 - cast(RoutedLayer, route).span
            tokens = super().forward(tokens, blocks[done:first], ctx)
            tokens = ctx.at(layer).run(partial(route, blocks=blocks[first : layer + 1]), tokens)
            done = layer + 1
        return super().forward(tokens, blocks[done:], ctx)

    def calibrate(self, run: Callable[[Policy], None]) -> None:
        super().calibrate(run)
        if isinstance(self.settings, RouterSettings) and self.default_budget is None:
            self.set_default_budget(min(1.0, self.dial.lowest + self.settings.capacity * self.dial.savings.sum()))

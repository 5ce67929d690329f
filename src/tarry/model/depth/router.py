"""Routing by chance, the baseline that every router has to beat."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from tarry.errors import TarryError
from tarry.model.core.block import Block, MethodPart, ParameterGroup
from tarry.model.core.context import ForwardContext, Past
from tarry.model.core.shape import Shape
from tarry.model.core.tokens import Tokens, select_top
from tarry.model.core.trace import linear_macs
from tarry.model.depth.routing import RoutedDepth, RoutedLayer, RouterSettings
from tarry.settings import Settings


class Router(MethodPart):
    """Subclass this, write `score`, and register it. Each routed layer gets an instance.

    Selection, calibration and caching come with the frame, and each linear map that the router
    owns is charged to the budget once per token.
    """

    settings_type: ClassVar[type[Settings]] = RouterSettings
    threshold: ClassVar[float] = 0.0  # the score that a token needs until the model is calibrated

    def __init__(self, shape: Shape, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def score(self, hidden: Tensor, past: Past) -> Tensor:
        """hidden [tokens, width] -> [tokens]; higher scores run the block.

        The tokens of all rows are packed together, so look at other tokens only through `past`.
        """
        raise NotImplementedError

    def forward(self, hidden: Tensor, past: Past) -> Tensor:
        score = self.score(hidden, past)
        if score.shape != hidden.shape[:1]:
            raise TarryError(f"{self.name} must give one score for each token, as [tokens], not {list(score.shape)}")
        return score.float()

    def weight(self, score: Tensor) -> Tensor | None:
        """What scales a chosen token's update; None is 1. The language-model loss trains the router through it."""
        return score.sigmoid() if list(self.parameters()) else None

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup("router", list(self.parameters()), self.settings.router_learning_rate)]


class ScoredRoute(RoutedLayer):
    def __init__(self, shape: Shape, settings: RouterSettings, number: int, router: Router) -> None:
        super().__init__(shape, settings, number)
        if settings.router_learning_rate and not list(router.parameters()):
            raise TarryError(f"router_learning_rate has no effect on {router.name}, which learns nothing; leave it out")
        self.router = router
        self.default_threshold = router.threshold
        self.macs = linear_macs(router)

    def forward(self, tokens: Tokens, ctx: ForwardContext, blocks: Sequence[Block]) -> Tokens:
        layout = tokens.layout
        score = self.router(tokens.hidden, Past(layout, ctx))
        ctx.add_cost("routing_macs", layout, self.macs)
        if ctx.teacher:
            chosen = select_top(score, layout, self.settings.capacity)
            ctx.record(layout, score=score, selected=layout.membership(chosen))
        else:
            chosen = self.choose(score, layout, ctx)
        return tokens.run_on(chosen, lambda some: blocks[0](some, ctx), self.router.weight(score))


class RouterDepth(RoutedDepth):
    router_type: ClassVar[type[Router]]

    def make_route(self, shape: Shape, number: int) -> RoutedLayer:
        return ScoredRoute(shape, self.settings, number, self.router_type(shape, self.settings))


def depth_for(router: type[Router]) -> type[RouterDepth]:
    """The depth method that routes by this router's score."""
    shared = {name: getattr(router, name) for name in ("name", "source", "settings_type", "__doc__", "__module__")}
    return type(router.__name__, (RouterDepth,), {**shared, "router_type": router})


class RandomRouter(Router):
    """A baseline: tokens are chosen at random."""

    name = "random"
    source = "arXiv 2404.02258"
    threshold = 0.5

    def score(self, hidden: Tensor, past: Past) -> Tensor:
        return past.noise()

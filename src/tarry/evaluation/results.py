"""What an evaluation reports."""

import math
from dataclasses import dataclass, field
from typing import Any

from tarry.checkpoint.model import Model
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.trace import Cost
from tarry.model.decoder import Routing
from tarry.model.output import Output


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # that were predicted: all but the first of each window, or a task's answers
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float | None
    budget_requested: float | None  # None: the method's own rule, or the teacher's
    budget_realised: float
    kv_bytes_per_token: float
    flops_per_token: float  # with attention and the head
    routing: Routing  # only a causal loss is a likelihood
    context: int
    bos: bool  # whether each window opened with the tokenizer's BOS token
    layers: list[dict[str, Any]]
    accuracy: float | None = None  # on a task: the share of answers that are right
    levels: list[dict[str, Any]] = field(default_factory=list)  # on a task: by difficulty, the longer test included
    uncertainty: dict[str, float] | None = None  # over several passes, if they were asked for
    latents: dict[str, Any] | None = None  # then also these, if the model has any
    graph: dict[str, float] | None = None  # on the knowledge graph: memorisation, a baseline and its entropy


class Tally:
    """Sums over the batches of an evaluation."""

    def __init__(self, model: Model, budget: float | None, routing: Routing) -> None:
        self.model, self.budget, self.routing = model, budget, routing
        self.nats, self.predicted, self.text_bytes, self.context = 0.0, 0, 0, 0
        self.cost, self.stats = Cost(), RoutingStats()

    def add(self, output: Output, predicted: int, nats: float) -> None:
        """A call that made no logits itself, and how many of its tokens were then scored."""
        head = self.model.head
        self.cost += output.cost + Cost(head_macs=predicted * head.in_features * head.out_features)
        self.stats.add(output.trace)
        self.nats, self.predicted = self.nats + nats, self.predicted + predicted
        self.context = max(self.context, output.hidden.shape[1] + 1)

    def result(self) -> Evaluation:
        loss, cost, tokenizer = self.nats / self.predicted, self.cost, self.model.tokenizer
        by_default = self.budget is None and self.routing == "causal"
        return Evaluation(
            tokens=self.predicted,
            loss=loss,
            perplexity=perplexity(loss),
            bits_per_byte=self.nats / math.log(2) / self.text_bytes if self.text_bytes else None,
            budget_requested=self.model.default_budget if by_default else self.budget,
            budget_realised=cost.budget,
            kv_bytes_per_token=cost.kv_bytes / cost.tokens,
            flops_per_token=cost.flops / cost.tokens,
            routing=self.routing,
            context=self.context,
            bos=bool(tokenizer and tokenizer.start_ids),
            layers=self.stats.by_layer(),
        )


def perplexity(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)

"""The result of an evaluation, and the running totals from which it is computed."""

import math
from dataclasses import dataclass, field
from typing import Any

from tarry.checkpoint.model import AnyModel
from tarry.evaluation.routing_stats import RoutingStats
from tarry.model.core.cost import Cost
from tarry.model.decoder import Routing
from tarry.model.output import Output
from tarry.model.plain.network import LossKind


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # the scored tokens: all but the first of each window, or the answers of conversations or a task
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float | None
    budget_requested: float | None  # None under top-k routing, or if the method routes by its own rule
    budget_realised: float
    kv_bytes_per_token: float
    flops_per_token: float  # including attention and the output head
    routing: Routing  # only a causal loss is a likelihood
    context: int
    bos: bool  # whether each window started with the tokenizer's BOS token
    layers: list[dict[str, Any]]  # each layer's routing statistics
    accuracy: float | None = None  # on a task: the share of answers that are correct
    levels: list[dict[str, Any]] = field(default_factory=list)  # on a task: a row for each level, and the longer ones
    uncertainty: dict[str, float] | None = None  # only with `samples`
    latents: dict[str, Any] | None = None  # only with `samples`, for a model that has latent units
    graph: dict[str, float] | None = None  # on the knowledge graph: memorisation, baselines and search entropy
    against: dict[str, Any] | None = None  # only with a base: the divergence from it, and the worst tokens
    weight_bytes_per_token: float = 0.0  # including the output head
    loss_kind: LossKind = "causal"  # or "bound", which is at least the causal loss, or "masked"
    f1: float | None = None  # This and the next two run from 0 to 100, and need a parser and true trees.
    attachment: float | None = None
    undirected_attachment: float | None = None
    parsing: dict[str, Any] | None = None  # the scores of every read-out, and of trivial trees


class EvaluationTotals:
    """Accumulates the loss, the cost and the routing statistics over batches."""

    def __init__(self, model: AnyModel, budget: float | None, routing: Routing) -> None:
        self.model, self.budget, self.routing = model, budget, routing
        self.loss_sum, self.scored_tokens, self.text_bytes, self.context = 0.0, 0, 0, 0
        self.cost, self.routing_stats = Cost(), RoutingStats()

    def add(self, output: Output, scored_tokens: int, loss_sum: float) -> None:
        """Adds a forward pass made with `logits="none"`. The cost of the head is added here, for the scored tokens."""
        self.cost += output.cost + output.rates.head_cost(scored_tokens)
        self.routing_stats.add(output.trace)
        self.loss_sum += loss_sum
        self.scored_tokens += scored_tokens
        self.context = max(self.context, output.hidden.shape[1] + 1)

    def result(self) -> Evaluation:
        loss, cost, tokenizer = self.loss_sum / self.scored_tokens, self.cost, self.model.tokenizer
        uses_default_budget = self.budget is None and self.routing == "causal"
        return Evaluation(
            tokens=self.scored_tokens,
            loss=loss,
            perplexity=perplexity(loss),
            bits_per_byte=self.loss_sum / math.log(2) / self.text_bytes if self.text_bytes else None,
            budget_requested=self.model.default_budget if uses_default_budget else self.budget,
            budget_realised=cost.budget,
            kv_bytes_per_token=cost.kv_bytes / cost.tokens,
            flops_per_token=cost.flops / cost.tokens,
            weight_bytes_per_token=cost.weight_bytes / cost.tokens,
            routing=self.routing,
            context=self.context,
            bos=bool(tokenizer and tokenizer.start_ids),
            layers=self.routing_stats.by_layer(),
            loss_kind=self.model.loss_kind,
        )


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)  # exp overflows a little above 700

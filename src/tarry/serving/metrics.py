"""What /metrics reports, in Prometheus's format."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tarry.engine.sequence import Sequence, realised_budget, tokens_per_pass

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
BUDGETS = tuple(tenths / 10 for tenths in range(1, 12))
TOKENS_PER_PASS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("tarry_responses", "HTTP responses.", ["route", "status"], registry=registry)
        self.first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival.", SECONDS)
        self._duration = self._histogram("request_duration_seconds", "From arrival to the last token.", SECONDS)
        self._budget = self._histogram("budget_realised", "The realised budget of each request.", BUDGETS)
        self._per_pass = self._histogram("tokens_per_pass", "New tokens for each pass, by request.", TOKENS_PER_PASS)
        self._endings = Counter("tarry_choices", "Finished choices.", ["ending"], registry=registry)
        self._tokens = Counter("tarry_tokens", "Tokens of finished requests.", ["kind"], registry=registry)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        Gauge(f"tarry_{name}", description, registry=self.registry).set_function(read)

    def count(self, prompts: list[list[Sequence[Any]]], seconds: float) -> None:
        sequences = [sequence for choices in prompts for sequence in choices]
        self._duration.observe(seconds)
        if budget := realised_budget([sequence.usage() for sequence in sequences]):
            self._budget.observe(budget)
        if tokens := sum(len(sequence.token_ids) for sequence in sequences):
            self._per_pass.observe(tokens_per_pass(tokens, sum(sequence.accepted_tokens for sequence in sequences)))
        for choices in prompts:
            self._tokens.labels("prompt").inc(len(choices[0].prompt))
            self._tokens.labels("cached").inc(choices[0].reused_tokens)
        for sequence in sequences:
            self._endings.labels(sequence.ending).inc()
            self._tokens.labels("generated").inc(len(sequence.token_ids))
            self._tokens.labels("drafted").inc(sequence.drafted_tokens)
            self._tokens.labels("accepted").inc(sequence.accepted_tokens)

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"tarry_{name}", description, buckets=buckets, registry=self.registry)

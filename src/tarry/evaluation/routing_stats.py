"""Accumulates what each layer's router did, over any number of forward passes."""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

from tarry.model.core.cache import Site
from tarry.model.core.trace import Trace


class RoutingStats:
    def __init__(self) -> None:
        self._sums: defaultdict[Site, defaultdict[str, float]] = defaultdict(partial(defaultdict, float))
        self._counts = Counter[tuple[Site, str]]()

    def merge(self, other: "RoutingStats") -> None:
        self._counts.update(other._counts)
        for site, sums in other._sums.items():
            for name, total in sums.items():
                self._sums[site][name] += total

    def add(self, trace: Trace) -> None:
        values = {(signal.site, signal.name): signal.values.float() for signal in trace.signals if len(signal.values)}
        for (site, name), tensor in list(values.items()):
            if name == "foreseen":  # the tokens that the causal router would have selected
                values[site, "true_positive"] = tensor * values[site, "selected"]
        for (site, name), tensor in values.items():
            self._sums[site][name] += float(tensor.sum())
            self._counts[site, name] += tensor.numel()

    def by_layer(self) -> list[dict[str, Any]]:
        """Returns the mean of every signal in each layer. `rate` is the share of tokens that ran the layer.

        Under top-k routing, `precision` and `recall` compare the causal router's choices with the top-k ones, and
        `causal_rate` is the share that it would have run. Accuracy is left out: always skipping would score well.
        """
        layers = []
        for site, sums in sorted(self._sums.items()):
            means: dict[str, Any] = {name: total / self._counts[site, name] for name, total in sums.items()}
            if "true_positive" in means:
                true_positives = means.pop("true_positive")
                means["precision"] = true_positives / means["foreseen"] if means["foreseen"] else None
                means["recall"] = true_positives / means["selected"] if means["selected"] else None
                means["causal_rate"] = means.pop("foreseen")
            rate = {"rate": means.pop("selected")} if "selected" in means else {}
            layers.append(site.place() | rate | means)
        return layers

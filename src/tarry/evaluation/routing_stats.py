"""What the routers did, per layer, over any number of traces."""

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
        for (site, name), own in list(values.items()):
            if name == "foreseen":
                values[site, "hit"] = own * values[site, "selected"]
        for (site, name), own in values.items():
            self._sums[site][name] += float(own.sum())
            self._counts[site, name] += own.numel()

    def by_layer(self) -> list[dict[str, Any]]:
        """The mean of every signal. `rate` is the share of tokens that ran.

        Where a teacher chose, `precision` and `recall` judge the causal router, and `causal_rate` is the share
        that it would have run. Accuracy would flatter a router that always skips.
        """
        layers = []
        for site, sums in sorted(self._sums.items()):
            means: dict[str, Any] = {name: total / self._counts[site, name] for name, total in sums.items()}
            if "hit" in means:
                hits = means.pop("hit")
                means["precision"] = hits / means["foreseen"] if means["foreseen"] else None
                means["recall"] = hits / means["selected"] if means["selected"] else None
                means["causal_rate"] = means.pop("foreseen")
            rate = {"rate": means.pop("selected")} if "selected" in means else {}
            layers.append(site.place() | rate | means)
        return layers

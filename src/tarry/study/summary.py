"""From runs to what can be said of entrants: means, intervals, differences and frontiers."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Record = dict[str, Any]

CONFIDENCE = 0.95
AVERAGED = ("budget_realised", "flops_per_token", "kv_bytes_per_token", "training_seconds")
WITH_INTERVALS = ("loss", "bits_per_byte", "accuracy")
COSTS = ("flops_per_token", "decode_ms", "kv_bytes_per_token")
BETTER, WORSE, NOISE, UNKNOWN = "better", "worse", "within noise", "noise unknown"
APART = "held-out texts differ"


def student_t(freedom: int) -> float:
    """The two-sided quantile. With t = √freedom tan θ, the density of θ is a power of its cosine."""
    angles = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, angles[1:]))


def interval(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean, and how far the true mean may be from it. One value gives no such margin."""
    if len(values) < 2:
        return next(iter(values), None), None
    return statistics.mean(values), student_t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def difference(runs: Sequence[Record], others: Sequence[Record], metric: str) -> Record:
    """Paired by seed, which fixes the order of the data."""
    theirs = {run["seed"]: run[metric] for run in others}
    mean, margin = interval([run[metric] - theirs[run["seed"]] for run in runs if run["seed"] in theirs])
    verdict = UNKNOWN if mean is None or margin is None else NOISE if abs(mean) <= margin else (WORSE, BETTER)[mean < 0]
    return {"difference": mean, "difference_margin": margin, "verdict": verdict}


def averages(runs: Sequence[Record]) -> Record:
    row: Record = {"seeds": len(runs)}
    for name in WITH_INTERVALS:
        row[name], row[f"{name}_margin"] = interval([run[name] for run in runs if run[name] is not None])
    flattery = [run["loss"] - run["teacher_loss"] for run in runs if run["teacher_loss"] is not None]
    row["flattery"], row["flattery_margin"] = interval(flattery)
    return row | {name: statistics.mean(run[name] for run in runs) for name in AVERAGED}


def mean_curves(runs: Sequence[Record]) -> dict[str, list[list[float | None]]]:
    """For each curve: step, mean and margin."""
    by_name: dict[str, dict[int, list[float]]] = {}
    for run in runs:
        for name, points in run["curves"].items():
            for step, value in points:
                by_name.setdefault(name, {}).setdefault(step, []).append(value)
    return {name: [[step, *interval(own[step])] for step in sorted(own)] for name, own in by_name.items()}


def judge(
    rows: Sequence[Record], runs: Mapping[str, Sequence[Record]], metric: str, texts: Mapping[str, Any] | None = None
) -> None:
    """Add to each row its difference from the one that it stands `against`, and its places on the frontiers.

    `texts` tells apart the texts that entrants were scored on.
    """
    best, texts = min(rows, key=lambda row: row[metric]), texts or {}

    def compared(entrant: str, other: str) -> Record:
        found = difference(runs[entrant], runs.get(other, ()), metric)
        return found if texts.get(entrant) == texts.get(other) else found | {"verdict": APART}

    for row in rows:
        row |= compared(row["entrant"], row["against"])
        row["verdict"] = row["verdict"] if row["against"] in runs else None
        row["against_best"] = "best" if row is best else compared(row["entrant"], best["entrant"])["verdict"]
        row["frontiers"] = [cost for cost in COSTS if not any(_beats(other, row, metric, cost) for other in rows)]


def _beats(one: Record, other: Record, *names: str) -> bool:
    return all(one[name] <= other[name] for name in names) and any(one[name] < other[name] for name in names)

"""Statistics over a comparison's seeds: means, confidence intervals, paired differences and Pareto frontiers."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import mpmath

Record = dict[str, Any]

CONFIDENCE = 0.95
QUALITY_METRICS = ("loss", "bits_per_byte", "accuracy")  # reported with confidence intervals
AVERAGED_COSTS = ("budget_realised", "flops_per_token", "kv_bytes_per_token", "training_seconds")
FRONTIER_COSTS = ("flops_per_token", "decode_ms", "kv_bytes_per_token")


@cache
def t_quantile(degrees_of_freedom: int) -> float:
    """Returns the two-sided critical value of Student's t distribution at CONFIDENCE.

    SciPy has it too, but once SciPy is installed Numba imports it, which delays every command that runs a kernel.
    """

    def mass_within(t: Any) -> Any:
        return mpmath.betainc(0.5, degrees_of_freedom / 2, 0, t**2 / (t**2 + degrees_of_freedom), regularized=True)

    return float(mpmath.findroot(lambda t: mass_within(t) - CONFIDENCE, 2))


def mean_and_margin(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns the mean and the half-width of its confidence interval, or None where there are too few values."""
    if len(values) < 2:
        return next(iter(values), None), None
    return statistics.mean(values), t_quantile(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def paired_difference(runs: Sequence[Record], baseline_runs: Sequence[Record], metric: str) -> Record:
    """Pairs runs by seed, because the seed fixes the order of the data. A lower `metric` is better."""
    baseline = {run["seed"]: run[metric] for run in baseline_runs}
    mean, margin = mean_and_margin([run[metric] - baseline[run["seed"]] for run in runs if run["seed"] in baseline])
    if mean is None or margin is None:
        verdict = "noise unknown"
    elif abs(mean) <= margin:
        verdict = "within noise"
    else:
        verdict = "better" if mean < 0 else "worse"
    return {"difference": mean, "difference_margin": margin, "verdict": verdict}


def mean_over_seeds(runs: Sequence[Record]) -> Record:
    row: Record = {"seeds": len(runs)}
    for name in QUALITY_METRICS:
        row[name], row[f"{name}_margin"] = mean_and_margin([run[name] for run in runs if run[name] is not None])
    # The non-causal gain is how much lower the loss is under top-k routing. Its JSON key is `flattery`.
    non_causal_gains = [run["loss"] - run["teacher_loss"] for run in runs if run["teacher_loss"] is not None]
    row["flattery"], row["flattery_margin"] = mean_and_margin(non_causal_gains)
    return row | {name: statistics.mean(run[name] for run in runs) for name in AVERAGED_COSTS}


def mean_curves(runs: Sequence[Record]) -> dict[str, list[list[float | None]]]:
    """Returns each curve as a list of [step, mean, margin]."""
    curves: dict[str, dict[int, list[float]]] = {}
    for run in runs:
        for name, points in run["curves"].items():
            for step, value in points:
                curves.setdefault(name, {}).setdefault(step, []).append(value)
    return {
        name: [[step, *mean_and_margin(values)] for step, values in sorted(by_step.items())]
        for name, by_step in curves.items()
    }


def add_verdicts(
    rows: Sequence[Record],
    runs: Mapping[str, Sequence[Record]],
    metric: str,
    held_out_identities: Mapping[str, Any] | None = None,
) -> None:
    """Adds to each row how it compares with its baseline (`against`) and the best row, and which frontiers it is on.

    Two candidates whose `held_out_identities` differ were scored on different text, so neither is called better.
    """
    best, identities = min(rows, key=lambda row: row[metric]), held_out_identities or {}

    def compare_pair(label: str, other_label: str) -> Record:
        difference = paired_difference(runs[label], runs.get(other_label, ()), metric)
        if identities.get(label) != identities.get(other_label):
            difference["verdict"] = "held-out texts differ"
        return difference

    against_best = {row["entrant"]: compare_pair(row["entrant"], best["entrant"])["verdict"] for row in rows}
    del against_best[best["entrant"]]
    # The lowest mean is called best only if every other is clearly worse.
    against_best[best["entrant"]] = next((verdict for verdict in against_best.values() if verdict != "worse"), "best")
    for row in rows:
        row |= compare_pair(row["entrant"], row["against"])
        if row["against"] not in runs:
            row["verdict"] = None
        row["against_best"] = against_best[row["entrant"]]
        row["frontiers"] = [
            cost for cost in known_costs(rows) if not any(_dominates(other, row, metric, cost) for other in rows)
        ]


def known_costs(rows: Sequence[Record]) -> list[str]:
    """A model that does not decode has no time for it."""
    return [cost for cost in FRONTIER_COSTS if all(row[cost] is not None for row in rows)]


def _dominates(row: Record, other: Record, *keys: str) -> bool:
    return all(row[key] <= other[key] for key in keys) and any(row[key] < other[key] for key in keys)

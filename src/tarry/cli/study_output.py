"""Prints the results of `compare`, `sizes` and `diagnose`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tarry.cli.evaluation_output import describe_frequency_baseline
from tarry.cli.terminal import Record, format_or_dash, layer_label, print_table
from tarry.escaping import escape_unprintable

COLUMN_TITLES = {  # any other column is titled by its JSON key
    "entrant": "candidate",
    "kv_bytes_per_token": "cache bytes",
    "of": "vector",
    "next_loss": "next token",
    "own_loss": "current token",
}


def print_estimate(result: Record) -> None:
    specs = {"entrant": "", "layers": "", "width": "", "ffn_width": "", "parameters": ",", "training_flops": ".2e"}
    _print_columns(result["entrants"], specs)


def print_comparison(result: Record) -> None:
    metric, rows = result["metric"], []
    for row in result["entrants"]:
        cells = {
            metric: _with_margin(row[metric], row[f"{metric}_margin"]),
            "difference": _with_margin(row["difference"], row["difference_margin"], sign="+"),
            "MFLOP": row["flops_per_token"] / 1e6,
        }
        rows.append(row | cells)
    quality = {"entrant": "", metric: "", "accuracy": ".1%", "difference": "", "verdict": ""}
    costs = {"parameters": ",", "MFLOP": ",.2f", "decode_ms": ".3f", "kv_bytes_per_token": ",.0f"}
    _print_columns(rows, quality | costs)
    kind = {"causal": "causal", "bound": "upper bounds", "masked": "masked"}[rows[0]["loss_kind"]]
    print(f"\nScores are {kind}, on {result['scored_on']} data, with 95% intervals over seeds. Costs are per token.")
    for run in result["failures"]:
        print(escape_unprintable(f"Failed: {run['entrant']}, seed {run['seed']}: {run['error']}"))
    print(escape_unprintable(f"Report: {Path(result['folder'], 'report.html')}"))


def print_size_sweep(result: Record) -> None:
    scores = {"validation_loss": ".3f", "best_step": ",", "test_loss": ".3f", "accuracy": ".1%"}
    graph_scores = {"among_plausible": ".1%", "memorised": ".1%"}
    rows = [row | (row["graph"] or {}) for row in result["sizes"]]
    _print_columns(rows, {"size": "", "parameters": ","} | scores | graph_scores)
    size, largest = result["smallest_sufficient"], result["sizes"][-1]
    print(f"\nThe smallest size within {result['tolerance']:g} of the best validation loss is {size}.")
    if size == largest["size"]:
        print("That is the largest size tried, so a larger one may be better still.")
    if graph := largest["graph"]:
        print(f"Always choosing the relation's most frequent tail scores {describe_frequency_baseline(graph)}.")
        print(f"The graph has {graph['search_entropy']:,.0f} bits of search entropy.")


def print_diagnosis(result: Record) -> None:
    print(f"Isotropy on {result['tokens']:,} tokens. The used share is the participation ratio divided by the width.")
    print("The top direction is the share of the variance along the first principal component.")
    _print_columns(
        [row | {"layer": layer_label(row)} for row in result["isotropy"]],
        {"layer": "", "of": "", "used_share": ".1%", "if_isotropic": ".1%", "top_direction": ".1%"},
    )
    print("\nEach signal's rank correlation with the loss on the next token, and with the loss on the current one")
    _print_columns(
        [row | {"layer": layer_label(row)} for row in result["tracking"]],
        {"layer": "", "signal": "", "tokens": ",", "next_loss": "+.2f", "own_loss": "+.2f"},
    )


def _print_columns(rows: Sequence[Record], specs: Mapping[str, str]) -> None:
    """Prints a column for each key of `specs`, in its format, unless no row has a value for it."""
    keys = [key for key in specs if any(row.get(key) is not None for row in rows)]
    print_table(
        [COLUMN_TITLES.get(key, key.replace("_", " ")) for key in keys],
        ([format_or_dash(row.get(key), specs[key]) for key in keys] for row in rows),
    )


def _with_margin(mean: float | None, margin: float | None, sign: str = "") -> str | None:
    if mean is None:
        return None
    return f"{mean:{sign}.3f}" if margin is None else f"{mean:{sign}.3f} ± {margin:.3f}"

"""Printing what experiments found."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tarry.cli.printing import Record, baseline, site_label, table
from tarry.visible import visible


def _columns(rows: Sequence[Record], forms: Mapping[str, str]) -> None:
    """Without the columns that no row has."""
    forms = {name: form for name, form in forms.items() if any(row.get(name) is not None for row in rows)}
    table(
        [name.replace("_", " ") for name in forms],
        (["-" if row.get(name) is None else format(row[name], form) for name, form in forms.items()] for row in rows),
    )


def _spread(mean: float | None, margin: float | None, sign: str = "") -> str | None:
    return None if mean is None else f"{mean:{sign}.3f}" + ("" if margin is None else f" ± {margin:.3f}")


def estimate(result: Record) -> None:
    forms = {"entrant": "", "layers": "", "width": "", "ffn_width": "", "parameters": ",", "training_flops": ".2e"}
    _columns(result["entrants"], forms)


def comparison(result: Record) -> None:
    metric = result["metric"]
    rows = [
        row
        | {metric: _spread(row[metric], row[f"{metric}_margin"]), "MFLOP": row["flops_per_token"] / 1e6}
        | {"difference": _spread(row["difference"], row["difference_margin"], "+"), "cache": row["kv_bytes_per_token"]}
        for row in result["entrants"]
    ]
    quality = {"entrant": "", metric: "", "accuracy": ".1%", "difference": "", "verdict": ""}
    _columns(rows, quality | {"parameters": ",", "MFLOP": ",.2f", "decode_ms": ".3f", "cache": ",.0f"})
    print(f"\nCausal, on {result['scored_on']} data, with 95% intervals over seeds. Costs are for a token.")
    for run in result["failures"]:
        print(visible(f"Failed: {run['entrant']}, seed {run['seed']}: {run['error']}"))
    print(f"Report: {Path(result['folder'], 'report.html')}")


def sweep(result: Record) -> None:
    losses = {"validation_loss": ".3f", "best_step": ",", "test_loss": ".3f", "accuracy": ".1%"}
    rows = [row | (row["graph"] or {}) for row in result["sizes"]]
    _columns(rows, {"size": "", "parameters": ","} | losses | {"among_plausible": ".1%", "memorised": ".1%"})
    size, largest = result["smallest_sufficient"], result["sizes"][-1]
    print(f"\nThe smallest size within {result['tolerance']:g} of the best validation loss is {size}.")
    if size == largest["size"]:
        print("That is the largest tried, so a larger one may be better still.")
    if graph := largest["graph"]:
        print(f"Choosing the relation's commonest tail scores {baseline(graph)}.")
        print(f"The graph has {graph['search_entropy']:,.0f} bits of search entropy.")


def diagnosis(result: Record) -> None:
    isotropy, tracking = (
        [row | {"layer": site_label(row)} for row in result[name]] for name in ("isotropy", "tracking")
    )
    print(
        f"Isotropy, on {result['tokens']:,} tokens: the share of the width that is in use, and the variance on one axis"
    )
    _columns(isotropy, {"layer": "", "of": "", "used_share": ".1%", "if_isotropic": ".1%", "top_direction": ".1%"})
    print("\nRank correlation with the loss on the next token, and on the token itself")
    _columns(tracking, {"layer": "", "signal": "", "tokens": ",", "next_loss": "+.2f", "own_loss": "+.2f"})

"""Prints the results of `train`, `retrofit`, `bench` and `methods`."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable

from tarry.cli.terminal import Record, describe_budget, format_or_dash, print_table
from tarry.escaping import escape_unprintable

LOSS_NAMES = {"causal": "loss", "bound": "upper bound on the loss", "masked": "masked loss"}


def print_training(result: Record) -> None:
    validation = result["validation"]
    print(escape_unprintable(f"{result['folder']}: {result['method']}, {result['parameters']:,} parameters"))
    accuracy = "" if validation.get("accuracy") is None else f" and accuracy {validation['accuracy']:.1%}"
    loss = f"{LOSS_NAMES[validation['loss_kind']]} {validation['loss']:.3f}"
    budget = f" at the default budget {describe_budget(validation)}" if result["budgets"] else ""
    print(f"Held-out {loss}{accuracy}{budget}.")
    if "kept_step" in result:
        print(f"The saved weights are those of step {result['kept_step']}, which had the lowest held-out loss.")
    if result["budgets"]:
        print()
        _print_rows([_budget_cells(row, result["budgets"][-1]["path"]) for row in result["budgets"]])


def print_dry_run(cost: Record) -> None:
    gigabytes = {name: f"{size / 1e9:,.2f}" for name, size in cost["memory"].items()}
    total = gigabytes.pop("total")
    breakdown = ", ".join(f"{name} {size}" for name, size in gigabytes.items())
    print(f"method      {cost['method']}")
    print(f"parameters  {cost['parameters']:,}")
    print(f"tokens      {cost['tokens']:,}, in {cost['steps']:,} steps")
    print(f"FLOPs       {cost['training_flops']:.2e} in total; {cost['forward_flops_per_token']:.2e} per token forward")
    print(f"memory      about {total} GB per process: {breakdown}")
    print(f"processes   {cost['processes']}, each with a micro-batch of {cost['rows_in_a_pass']} rows")


def print_retrofit(result: Record) -> None:
    default_budget, softmax_layers = result["default_budget"], result.get("kept_layers")
    if result["share_of_layers"] < 1:
        kind = f"a dense model with {result['share_of_layers']:.0%} of its layers"
    elif softmax_layers is not None:
        kind = "deltanet, with softmax attention in " + (f"layers {softmax_layers}" if softmax_layers else "no layer")
    elif default_budget is None:
        kind = f"{result['method']}, routing by its own rule by default"
    else:
        kind = f"{result['method']}, at budget {default_budget:.3g} by default"
    text = "text that the model generated" if result["own_text"] else "the data"
    print(escape_unprintable(f"{result['folder']}: {result['base']} as {kind}"))
    print(f"On {result['held_out_tokens']:,} held-out tokens of {text}:\n")
    _print_retrofit_table(result)
    if result["kl_divergence"] is not None:
        print(f"By default, the KL divergence from the base is {result['kl_divergence']:.3f} nats per token.")
    if fragile := result.get("fragile"):
        print(f"\nThese matrices are fragile, so tokens read more of them: {', '.join(fragile)}")


def print_speculative(result: Record) -> None:
    divergence, kind = format_or_dash(result["kl_divergence"], ".4f"), format_or_dash(result["bits"], ".2f")
    weights, size = result["weights"] if result["bits"] is None else f"{kind} bits", result["bytes"]
    plain = result["with_lookup"]["plain_tokens_per_second"]

    def row(name: str, size: int, speed_up: float = 1, tokens_per_pass: float = 1, **_: float) -> list[str]:
        speeds = f"{plain * speed_up:,.1f}", f"{speed_up:.2f}", f"{tokens_per_pass:.2f}"
        return [name, f"{size / 1e6:,.1f}", divergence, *speeds]

    rows = [["the base", f"{result['base_bytes'] / 1e6:,.1f}", "0", "-", "-", "-"], row(weights, size)]
    rows.append(row("with prompt lookup", size, **result["with_lookup"]))
    if result["with_drafter"]:
        rows.append(row("with the drafter too", size + result["draft_bytes"], **result["with_drafter"]))
    drafter = f", with {result['draft'] or 'a draft head'} as its drafter" * result["has_drafter"]
    print(escape_unprintable(f"{result['folder']}: {result['base']} in {result['weights']} weights{drafter}") + "\n")
    print_table(["", "weights, MB", "KL divergence", "tokens/s", "speed-up", "tokens for each pass"], rows)
    print("\nSpeeds are for one text at a time on this machine, on short prompts of prose, code and conversation.")
    if result["held_out_tokens"]:
        text = "the model's own text" if result["own_text"] else "the data"
        print(f"The divergence is from the base, on {result['held_out_tokens']:,} held-out tokens of {text}.")
    if training := result.get("draft_training"):
        print(
            f"The draft head trained for {training['minutes']:,.0f} min on {training['tokens']:,} tokens, "
            f"and guesses {training['agreement']:.0%} of held-out ones."
        )
    if result["with_drafter"] and not result["has_drafter"]:
        print("The drafter does not pay here, so the model is saved without it.")
        if training:
            print("The head is kept in the inner folder unused-drafter, which --draft takes.")


def _print_retrofit_table(result: Record) -> None:
    """A speed-up is over the same weights with nothing skipped, so that quantization's gain is not the budget's."""
    base, unrouted, *_ = rows = result["budgets"]
    weights, base_weights = result["weights"], result["base_weights"]
    reference = base if weights == base_weights else unrouted
    table = []
    for row in rows:
        speed_up = row["tokens_per_second"] / reference["tokens_per_second"]
        cells = {
            "weights": base_weights if row is base else weights,
            "KL divergence": format_or_dash(row["kl_divergence"], ".4f"),
            "speed-up": "-" if row is base and reference is unrouted else f"{speed_up:.2f}",
        }
        table.append(_budget_cells(row, rows[-1]["path"], cells))
    _print_rows(table)
    if reference is base:
        print("\nThe speed-up is over the base.")
    else:
        ratio = unrouted["tokens_per_second"] / base["tokens_per_second"]
        print(f"\nThe speed-up is over {weights} at budget 1, which is itself {ratio:.2f} times as fast as the base.")


def _budget_cells(row: Record, path: str, comparison: Record | None = None) -> dict[str, str]:
    """Returns a row of a budget table, keyed by column titles. `comparison` has the cells that only a retrofit has."""
    metric, spec = ("perplexity", ".2f") if row.get("accuracy") is None else ("accuracy", ".1%")
    return {
        "budget": "base" if row["budget_requested"] is None else f"{row['budget_requested']:.2f}",
        "realised": f"{row['budget_realised']:.3f}",
        "loss": f"{row['loss']:.3f}",
        metric: format(row[metric], spec),
        **(comparison or {}),
        f"tokens/s ({path})": f"{row['tokens_per_second']:,.0f}",
        "cache bytes/token": f"{row['kv_bytes_per_token']:,.0f}",
    }


def _print_rows(rows: list[dict[str, str]]) -> None:
    print_table(list(rows[0]), (list(cells.values()) for cells in rows))


def print_bench(result: Record) -> None:
    prefill_rows, decode_rows = [], []
    for row in result["rows"]:
        first_token = {"first token": f"{row['prefill']['seconds_to_first_token']['median']:.3f} s"}
        prefill_rows.append(_bench_cells(row, row["prefill"]) | first_token)
        memory = {
            "bandwidth": f"{row['decode']['bandwidth_share']:.0%}",
            "cache MB": f"{row['cache_bytes'] / 1e6:,.1f}",
            "peak MB": f"{row['peak_bytes'] / 1e6:,.0f}" if row["peak_bytes"] else "-",
        }
        decode_rows.append(_bench_cells(row, row["decode"]) | memory)

    print(f"{result['device']}, memory bandwidth {result['bandwidth'] / 1e9:.0f} GB/s; {result['weights']} weights")
    print(f"Medians of {result['rounds']} rounds on {result['text']}, with their ranges.")
    for title, rows in (("Prefill", prefill_rows), (f"Decoding {result['new_tokens']} more tokens", decode_rows)):
        print(f"\n{title}")
        _print_rows(rows)
    if "speculation" in result:
        print("\nGenerating at temperature 0.7, with the drafter and prompt lookup, and without either")
        _print_rows([_speculation_cells(row) for row in result["speculation"]])
    print("\nrealised/ideal: the share of time saved over that of FLOPs, or of weight bytes for channels; 1 is ideal")


def _speculation_cells(row: Record) -> dict[str, str]:
    return {
        "rows": f"{row['batch_size']}x{row['context']}",
        "tokens/s": f"{row['tokens_per_second']:,.1f}",
        "without": f"{row['plain_tokens_per_second']:,.1f}",
        "speed-up": f"{row['speed_up']:.2f}",
        "tokens for each pass": f"{row['tokens_per_pass']:.2f}",
    }


def _bench_cells(row: Record, phase: Record) -> dict[str, str]:
    """Returns the cells that the prefill and decoding tables have in common, keyed by their column titles."""
    if row["method"] == "dense":
        budget = "dense"
    else:
        budget = "own rule" if row["budget_requested"] is None else f"{row['budget_requested']:.2f}"
    share_of_ideal = phase["time_saved_per_flop_saved"]
    return {
        "rows": f"{row['batch_size']}x{row['context']}",
        "budget": budget,
        "realised": f"{phase['budget_realised']:.3f}",
        "MFLOP/token": f"{phase['flops_per_token'] / 1e6:,.1f}",
        "path": phase["path"],
        "tokens/s": "{median:,.0f} ({low:,.0f}-{high:,.0f})".format(**phase["tokens_per_second"]),
        "speed-up": f"{phase['speed_up']['median']:.2f}",
        "realised/ideal": f"{share_of_ideal['median']:.2f}" if share_of_ideal else "-",
    }


def print_methods(methods: Iterable[Record]) -> None:
    for method in methods:
        print(f"{method['name']} ({method['axis']}; {method['source'] or 'no source given'})\n  {method['summary']}")
        for setting in method["settings"]:
            assignment = f"{setting['name']} = {json.dumps(setting['default'])}"
            line = f"{assignment:34} {setting['help']}"
            print(textwrap.fill(line, 110, initial_indent=" " * 4, subsequent_indent=" " * 39))
        print()

"""Results on standard output, and everything else on standard error."""

from __future__ import annotations

import json
import logging
import math
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tarry.visible import visible

if TYPE_CHECKING:
    from tarry.generation.text import Generation

Record = Mapping[str, Any]
Cell = Callable[[Record, Record], str]  # of a benchmark's row, and one phase of it


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if speaks():
            print(f"tarry: {visible(record.getMessage())}", file=sys.stderr)


def speaks() -> bool:
    """Of the processes that share a run, only the first does."""
    group = sys.modules.get("tarry.training.process_group")  # not imported here, because it brings PyTorch
    return group is None or not group.has_followed


def mistake(message: str) -> int:
    print(f"tarry: error: {visible(' '.join(message.splitlines()))}", file=sys.stderr)
    return 2


def as_json(value: Any) -> None:
    # JSON has no NaN or Infinity, so those become null.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [list(map(visible, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def run_result(result: Record) -> None:
    validation = result["validation"]
    print(f"{result['folder']}: {result['method']}, {result['parameters']:,} parameters")
    accuracy = "" if validation.get("accuracy") is None else f" and accuracy {validation['accuracy']:.1%}"
    print(f"Held-out loss {validation['loss']:.3f}{accuracy} at the default {_budgets(validation)}.\n")
    _budget_table(result["budgets"])


def dry_run(cost: Record) -> None:
    memory = {name: f"{size / 1e9:,.2f}" for name, size in cost["memory"].items()}
    print(f"method      {cost['method']}")
    print(f"parameters  {cost['parameters']:,}")
    print(f"tokens      {cost['tokens']:,}, in {cost['steps']:,} steps")
    print(
        f"FLOPs       {cost['training_flops']:.2e} in all; {cost['forward_flops_per_token']:.2e} for a token, forward"
    )
    print(f"memory      about {memory.pop('total')} GB in each process: {', '.join(map(' '.join, memory.items()))}")
    print(f"processes   {cost['processes']}, each with {cost['rows_in_a_pass']} rows in a pass")


def retrofit_result(result: Record) -> None:
    default, share = result["default_budget"], result["share_of_layers"]
    if share < 1:
        kind = f"a dense model with {share:.0%} of its layers"
    elif (kept := result.get("kept_layers")) is not None:
        kind = f"deltanet, with softmax attention in {f'layers {kept}' if kept else 'no layer'}"
    else:
        kind = (
            f"{result['method']}, at "
            + ("its own rule" if default is None else f"budget {default:.3g}")
            + " by default"
        )
    text = "the model's own text" if result["own_text"] else "the data"
    print(f"{result['folder']}: {result['base']} as {kind}")
    print(f"On {result['held_out_tokens']:,} held-out tokens of {text}:\n")
    _budget_table(result["budgets"])


def _budget_table(rows: Sequence[Record]) -> None:
    quality, form = ("perplexity", ".2f") if rows[0].get("accuracy") is None else ("accuracy", ".1%")
    table(
        ["budget", "realised", "loss", quality, f"tokens/s ({rows[-1]['path']})", "cache bytes/token"],
        (
            [
                "base" if row["budget_requested"] is None else f"{row['budget_requested']:.2f}",
                f"{row['budget_realised']:.3f}",
                f"{row['loss']:.3f}",
                format(row[quality], form),
                f"{row['tokens_per_second']:,.0f}",
                f"{row['kv_bytes_per_token']:,.0f}",
            ]
            for row in rows
        ),
    )


def scores(result: Record) -> None:
    if result["routing"] == "teacher":
        print("Teacher routing sees the future: this loss is a diagnostic, not a likelihood.")
    if result["accuracy"] is None:
        opening = "with" if result["bos"] else "no"
        print(f"tokens         {result['tokens']:,} (windows of {result['context']}, {opening} BOS)")
        print(f"loss           {result['loss']:.4f}")
        print(f"perplexity     {result['perplexity']:.2f}")
        print(f"bits per byte  {result['bits_per_byte'] or math.nan:.4f}")
    elif graph := result["graph"]:
        print(f"accuracy       {result['accuracy']:.1%} on {graph['questions']:,} unseen triples, among 10 options")
        print(f"               {graph['among_plausible']:.1%} when all options are plausible tails")
        print(f"by frequency   {baseline(graph)}")
        print(f"memorised      {graph['memorised']:.1%} of training triples")
        print(f"loss           {graph['answer_loss']:.4f} for each answer, {result['loss']:.4f} for each token")
        print(f"graph          {graph['search_entropy']:,.0f} bits of search entropy")
    else:
        _levels_table(result["levels"])
        print(f"\naccuracy       {result['accuracy']:.1%}, without the longer test")
        print(f"loss           {result['loss']:.4f}, on {result['tokens']:,} tokens of answers")
    print(f"budget         {_budgets(result).removeprefix('budget ')}")
    print(f"per token      {result['flops_per_token']:,.0f} FLOPs, {result['kv_bytes_per_token']:,.0f} bytes of cache")
    columns = [name for name in ("rate", "precision", "recall") if any(name in row for row in result["layers"])]
    if columns:
        print()
        table(
            ["layer", *columns],
            (
                [
                    site_label(row),
                    *("-" if row.get(name) is None else f"{row[name]:.3f}" for name in columns),
                ]
                for row in result["layers"]
            ),
        )


def baseline(graph: Record) -> str:
    return "{by_frequency:.1%}, and {by_frequency_among_plausible:.1%} among plausible tails".format(**graph)


def _levels_table(levels: Sequence[Record]) -> None:
    forms = {"mean_length": ".0f", "accuracy": ".1%", "majority": ".1%", "loss": ".3f", "budget_realised": ".3f"}
    table(
        ["level", "length", "accuracy", "commonest answer", "loss", "budget"],
        (
            [f"{'longer: ' * row['longer']}{row['level']}", *(format(row[name], form) for name, form in forms.items())]
            for row in levels
        ),
    )


def site_label(row: Record) -> str:
    repeat = f", pass {row['repeat'] + 1}" if "repeat" in row else ""
    return f"{row['layer']} {row.get('step', '')}".strip() + repeat


def bench(result: Record) -> None:
    print(f"{result['device']}, reading {result['bandwidth'] / 1e9:.0f} GB/s; {result['weights']} weights")
    print(f"Medians of {result['rounds']} rounds on {result['text']}, with their ranges.")
    print("\nPrefill")
    _bench_table(
        result["rows"], "prefill", {"first token": lambda _, own: f"{own['seconds_to_first_token']['median']:.3f} s"}
    )
    print(f"\nDecoding {result['new_tokens']} more")
    columns: dict[str, Cell] = {
        "bandwidth": lambda _, own: f"{own['bandwidth_share']:.0%}",
        "cache MB": lambda row, _: f"{row['cache_bytes'] / 1e6:,.1f}",
        "peak MB": lambda row, _: f"{row['peak_bytes'] / 1e6:,.0f}" if row["peak_bytes"] else "-",
    }
    _bench_table(result["rows"], "decode", columns)
    print("\nkept: the share of time saved, over the share of FLOPs saved")


def _bench_table(rows: Sequence[Record], phase: str, more: Mapping[str, Cell]) -> None:
    columns: dict[str, Cell] = {
        "rows": lambda row, _: f"{row['batch_size']}x{row['context']}",
        "budget": lambda row, _: _budget_label(row),
        "realised": lambda _, own: f"{own['budget_realised']:.3f}",
        "MFLOP/token": lambda _, own: f"{own['flops_per_token'] / 1e6:,.1f}",
        "path": lambda _, own: own["path"],
        "tokens/s": lambda _, own: "{median:,.0f} ({low:,.0f}-{high:,.0f})".format(**own["tokens_per_second"]),
        "speed-up": lambda _, own: f"{own['speed_up']['median']:.2f}",
        "kept": lambda _, own: f"{kept['median']:.2f}" if (kept := own["time_saved_per_flop_saved"]) else "-",
        **more,
    }
    table(list(columns), ([cell(row, row[phase]) for cell in columns.values()] for row in rows))


def _budget_label(row: Record) -> str:
    if row["method"] == "dense":
        return "dense"
    return "own rule" if row["budget_requested"] is None else f"{row['budget_requested']:.2f}"


def generation(
    made: Generation, prompts: Sequence[str], requested: float | None, json: bool, spell: Callable[[int], bytes]
) -> None:
    streaming = not json and len(prompts) == 1
    for piece in made:
        if streaming:
            print(piece.text, end="", flush=True)
    budgets = {"budget_requested": requested, "budget_realised": made.cost.budget}
    if json:
        rows = zip(prompts, made.texts, made.token_ids, made.endings, strict=True)
        keys = ("prompt", "text", "token_ids", "ending")
        continuations: list[dict[str, Any]] = [dict(zip(keys, row, strict=True)) for row in rows]
        for continuation, tokens in zip(continuations, made.uncertainty, strict=True):
            continuation |= {"uncertainty": [own._asdict() for own in tokens]} if tokens else {}
        as_json({"continuations": continuations} | budgets)
        return
    print("" if streaming else "\n---\n".join(made.texts), flush=True)
    for ids, tokens in zip(made.token_ids, made.uncertainty, strict=True):
        if tokens:
            print()
            names = (ascii(spell(token).decode(errors="replace")) for token in ids)
            cells = ([name, *(f"{value:.3f}" for value in own)] for name, own in zip(names, tokens, strict=True))
            table(["token", "probability", "entropy", "mutual information", "variance", "flip rate"], cells)
    print(f"tarry: {sum(map(len, made.token_ids))} tokens at {_budgets(budgets)}", file=sys.stderr)


def methods(described: Iterable[Record]) -> None:
    for method in described:
        print(f"{method['name']} ({method['axis']}; {method['source'] or 'no source given'})\n  {method['summary']}")
        for setting in method["settings"]:
            assignment = f"{setting['name']} = {json.dumps(setting['default'])}"
            print(
                textwrap.fill(
                    f"{assignment:34} {setting['help']}", 110, initial_indent=" " * 4, subsequent_indent=" " * 39
                )
            )
        print()


def _budgets(result: Record) -> str:
    requested = result["budget_requested"]
    asked = "by the method's own rule" if requested is None else f"{requested:.3g} requested"
    return f"budget {result['budget_realised']:.3f} ({asked})"

"""Results on standard output, and everything else on standard error."""

from __future__ import annotations

import json
import logging
import math
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tarry.generation.text import Generation

Record = Mapping[str, Any]


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"tarry: {record.getMessage()}", file=sys.stderr)


def mistake(message: str) -> int:
    print(f"tarry: error: {' '.join(message.splitlines())}", file=sys.stderr)
    return 2


def as_json(value: Any) -> None:
    # JSON has no NaN or Infinity, so those become null.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def run_result(result: Record) -> None:
    validation = result["validation"]
    print(f"{result['folder']}: {result['method']}, {result['parameters']:,} parameters")
    print(f"Held-out loss {validation['loss']:.3f} at the default {_budgets(validation)}.\n")
    _budget_table(result["budgets"])


def retrofit_result(result: Record) -> None:
    default, share = result["default_budget"], result["share_of_layers"]
    if share < 1:
        kind = f"a dense model with {share:.0%} of its layers"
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
    table(
        ["budget", "realised", "loss", "perplexity", f"tokens/s ({rows[-1]['path']})", "cache bytes/token"],
        (
            [
                "base" if row["budget_requested"] is None else f"{row['budget_requested']:.2f}",
                f"{row['budget_realised']:.3f}",
                f"{row['loss']:.3f}",
                f"{row['perplexity']:.2f}",
                f"{row['tokens_per_second']:,.0f}",
                f"{row['kv_bytes_per_token']:,.0f}",
            ]
            for row in rows
        ),
    )


def evaluation(result: Record) -> None:
    if result["routing"] == "teacher":
        print("Teacher routing sees the future: this loss is a diagnostic, not a likelihood.")
    opening = "with" if result["bos"] else "no"
    print(f"tokens         {result['tokens']:,} (windows of {result['context']}, {opening} BOS)")
    print(f"loss           {result['loss']:.4f}")
    print(f"perplexity     {result['perplexity']:.2f}")
    print(f"bits per byte  {result['bits_per_byte'] or math.nan:.4f}")
    print(f"budget         {_budgets(result).removeprefix('budget ')}")
    print(f"per token      {result['flops_per_token']:,.0f} FLOPs, {result['kv_bytes_per_token']:,.0f} bytes of cache")
    columns = [name for name in ("rate", "precision", "recall") if any(name in row for row in result["layers"])]
    if columns:
        print()
        table(
            ["layer", *columns],
            (
                [
                    f"{row['layer']} {row.get('step', '')}".strip(),
                    *("-" if row.get(name) is None else f"{row[name]:.3f}" for name in columns),
                ]
                for row in result["layers"]
            ),
        )


def generation(made: Generation, prompts: Sequence[str], requested: float | None, json: bool) -> None:
    streaming = not json and len(prompts) == 1
    for piece in made:
        if streaming:
            _write_text(piece.text)
    budgets = {"budget_requested": requested, "budget_realised": made.cost.budget}
    if json:
        rows = zip(prompts, made.texts, made.token_ids, made.endings, strict=True)
        keys = ("prompt", "text", "token_ids", "ending")
        as_json({"continuations": [dict(zip(keys, row, strict=True)) for row in rows]} | budgets)
        return
    _write_text("\n" if streaming else "\n---\n".join(made.texts) + "\n")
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


def _write_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)

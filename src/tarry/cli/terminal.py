"""Helpers for printing. Results go to standard output, and everything else goes to standard error."""

import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tarry.escaping import escape_control_codes, escape_unprintable
from tarry.files import strict_json

Record = Mapping[str, Any]


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_rank_zero():
            print(f"tarry: {escape_unprintable(record.getMessage())}", file=sys.stderr)


def is_rank_zero() -> bool:
    """When several processes share a run, only rank zero prints."""
    group = sys.modules.get("tarry.training.process_group")  # importing it here would also import PyTorch
    return group is None or not group.was_nonzero_rank


def print_error(message: str) -> int:
    """Prints the message on one line, and returns the exit status for a user's mistake."""
    print(f"tarry: error: {escape_unprintable(' '.join(message.splitlines()))}", file=sys.stderr)
    return 2


def print_text(text: str) -> None:
    """Prints what a model wrote. A terminal shows its control codes as text, and a pipe gets them unchanged."""
    print(escape_control_codes(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_reasoning(text: str) -> None:
    """Reasoning is no part of the answer, so it goes to standard error, where a terminal shows it dimmed."""
    dimmed = "NO_COLOR" not in os.environ and sys.stderr.isatty()
    text = escape_control_codes(text) if sys.stderr.isatty() else text
    print(f"\x1b[2m{text}\x1b[22m" if dimmed else text, end="", file=sys.stderr, flush=True)


class AnswerPrinter:
    """Prints the pieces of one answer as they come, with a blank line after its reasoning."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def print(self, text: str, is_reasoning: bool) -> None:
        if self._is_reasoning and not is_reasoning:
            print_reasoning("\n\n")
        self._is_reasoning = is_reasoning
        (print_reasoning if is_reasoning else print_text)(text)


def print_json(value: Any) -> None:
    print(strict_json(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [list(map(escape_unprintable, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))


def format_or_dash(value: Any, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def layer_label(row: Record) -> str:
    """Names a row's layer, with its step and pass if it has them."""
    repeat = f", pass {row['repeat'] + 1}" if "repeat" in row else ""
    return f"{row['layer']} {row.get('step', '')}".strip() + repeat


def describe_budget(result: Record) -> str:
    """Returns the realised budget, with the requested one beside it."""
    requested = result["budget_requested"]
    request = "by the method's own rule" if requested is None else f"{requested:.3g} requested"
    return f"{result['budget_realised']:.3f} ({request})"

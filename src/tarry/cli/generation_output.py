"""Prints the results of `generate`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tarry.cli.terminal import AnswerPrinter, Record, describe_budget, print_json, print_table, print_text

if TYPE_CHECKING:
    from tarry.generation.text import Generation


def print_generation(generation: Generation, prompts: Sequence[str], as_json: bool) -> None:
    """Runs the generation to its end. A single prompt's text is printed as it arrives."""
    request, streaming = generation.request, not as_json and len(prompts) == 1
    printer, generation.includes_reasoning = AnswerPrinter(), True
    for piece in generation:
        if streaming:
            printer.print(piece.text, piece.is_reasoning)
    budgets = {"budget_requested": request.options.budget, "budget_realised": generation.budget_realised}
    if as_json:
        from tarry.generation.completion import describe

        pairs = zip(prompts, generation.sequences, strict=True)
        continuations = [{"prompt": prompt, **describe(each)} for prompt, each in pairs]
        print_json({"continuations": continuations, **budgets, "tokens_per_pass": generation.tokens_per_pass})
        return

    print_text(("" if streaming else "\n---\n".join(generation.texts)) + "\n")

    def name(token: int) -> str:
        return ascii(request.tokenizer.token_bytes(token).decode(errors="replace"))

    for logprobs in filter(None, generation.logprobs):
        print()
        print_table(
            ["token", "log-probability", "most likely"],
            (
                [name(token), f"{logprob:.3f}", ", ".join(f"{name(other)} {value:.3f}" for other, value in top)]
                for token, logprob, top in logprobs
            ),
        )
    for ids, uncertainty in zip(generation.token_ids, generation.uncertainty, strict=True):
        if uncertainty:
            rows = [
                [name(token), *(f"{value:.3f}" for value in metrics)]
                for token, metrics in zip(ids, uncertainty, strict=True)
            ]
            print()
            print_table(["token", "probability", "entropy", "mutual information", "variance", "flip rate"], rows)
    summary = f"{sum(map(len, generation.token_ids))} tokens at budget {describe_budget(budgets)}"
    per_pass = f"; {generation.tokens_per_pass:.2f} tokens for each pass" * request.options.speculates
    print(f"tarry: {summary}{per_pass}", file=sys.stderr)


def print_file_summary(result: Record) -> None:
    resumed = f", of which {result['resumed_at']:,} were answered before" if result["resumed_at"] else ""
    per_pass = f", {result['tokens_per_pass']:.2f} for each pass" * (result["tokens_per_pass"] > 1)
    print(f"tarry: {result['prompts']:,} prompts{resumed}; {result['tokens']:,} new tokens{per_pass}", file=sys.stderr)

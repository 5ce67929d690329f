"""Measures speed against perplexity, for each way of making one model cheaper.

python benchmarks/tradeoffs.py runs/x/predictive runs/x/prune-0.8-tuned --data wikitext2-test.txt
"""

import argparse
import statistics
from operator import truediv
from pathlib import Path

import torch

import tarry
from tarry.checkpoint.tensors import distinct_state
from tarry.evaluation.bench import spread_rows
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.timing import TimedModel, time_in_turns, warm_up

CONTEXT, NEW_TOKENS, WINDOWS = 512, 64, 32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("retrofit")
    parser.add_argument("pruned")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    variants = {"float32": (arguments.base, "float32", 1), "bfloat16": (arguments.base, "bfloat16", 1)}
    variants["int8"] = (arguments.base, "int8", 1)
    for weights in ("float32", "int8"):
        variants[f"{weights}, budget 0.8"] = (arguments.retrofit, weights, 0.8)
        variants[f"{weights}, layers removed"] = (arguments.pruned, weights, 1)
    timed_models = [
        TimedModel(tarry.load(source, weights=weights, device="cpu"), budget)
        for source, weights, budget in variants.values()
    ]

    text = torch.tensor(timed_models[0].model.tokenizer.encode(arguments.data.read_text(encoding="utf-8")))
    rows = spread_rows(text, arguments.rounds, CONTEXT + NEW_TOKENS)[:, None]
    for timed in timed_models:
        warm_up(timed, rows[0, :, : CONTEXT + 2], CONTEXT)
    times = time_in_turns(timed_models, rows, CONTEXT)
    windows = text.unfold(0, CONTEXT, CONTEXT)
    windows = windows[torch.arange(WINDOWS) * len(windows) // WINDOWS]

    print("| | perplexity ÷ float32's | decoding | prefill | weights, MB |\n" + "| --- " * 5 + "|")
    reference = None
    for name, timed, seconds in zip(variants, timed_models, times, strict=True):
        perplexity = score_rows(timed.model, windows, timed.budget).perplexity
        reference = reference or perplexity
        decode = statistics.median(map(truediv, times[0].decode, seconds.decode))
        prefill = statistics.median(map(truediv, times[0].prefill, seconds.prefill))
        size = sum(tensor.nbytes for tensor in distinct_state(timed.model).values()) / 1e6
        print(f"| {name} | {perplexity / reference:.3f} | {decode:.2f}× | {prefill:.2f}× | {size:.0f} |", flush=True)


if __name__ == "__main__":
    main()

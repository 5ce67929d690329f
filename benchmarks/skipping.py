"""Measures how much of the saving in FLOPs becomes a saving in time, in int8, against the same weights run densely.

    python benchmarks/skipping.py runs/x/predictive --data wikitext2-test.txt
    python benchmarks/skipping.py runs/x/predictive --data wikitext2-test.txt --batches runs/x/SmolLM2-135M

Other methods are added to the same backbone and calibrated. They are not trained, because time depends only on how many
tokens run. With --batches, the table is each budgeted method's speed-up in decoding, as the batch grows.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from common import print_header, print_row

import tarry
from tarry.checkpoint.conversion import with_method
from tarry.study.bench import spread_rows

SHORT_CONTEXT = 32
BATCH_SIZES = (1, 2, 4, 8, 32)


def with_untrained_routers(base, method, text):
    model = with_method(base, method, {"probe_factor": 0} if method == "early-exit" else {}, seed=0).eval()
    tarry.calibrate(model, spread_rows(text, 8, 128))
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        return tarry.load(folder, weights="int8", device="cpu")


def report(model, budgets, arguments):
    def measure(phase, **shape):
        rows = tarry.bench(model, budgets, data=arguments.data, path="native", **shape)["rows"]
        return [row[phase] for row in rows[1:]]

    rounds = arguments.rounds
    # A prefill cannot be timed in short turns, so it is noisier and needs more rounds.
    columns = [measure("prefill", contexts=[512], new_tokens=1, rounds=7 * rounds)]
    for batch_size, new_tokens in ((1, 128), (8, 48), (32, 16)):
        shape = {"batch_sizes": [batch_size], "contexts": [SHORT_CONTEXT], "new_tokens": new_tokens}
        columns.append(measure("decode", **shape, rounds=rounds if batch_size > 1 else 3 * rounds))
    for budget, results in zip(budgets, zip(*columns, strict=True), strict=True):
        cells = [
            f"{result['time_saved_per_flop_saved']['median']:.2f} ({result['speed_up']['median']:.2f}×)"
            for result in results
        ]
        print_row(f"`{model.config.method}`", f"{budget:.2f}", *cells)


def report_batches(model, budget, arguments):
    shape = {"batch_sizes": BATCH_SIZES, "contexts": [SHORT_CONTEXT], "new_tokens": 24, "rounds": arguments.rounds}
    rows = tarry.bench(model, [budget], data=arguments.data, path="native", **shape)["rows"]
    timings = [row["decode"] for row in rows if row["budget_requested"] == budget]
    speed_ups = (f"{timing['speed_up']['median']:.2f}" for timing in timings)
    print_row(f"`{model.config.method}`", f"{timings[-1]['budget_realised']:.2f}", *speed_ups)


def batches(arguments, base, text):
    print_header("method", "realised budget", *(f"batch {size}" for size in BATCH_SIZES))
    for folder, budget in ((arguments.batches, 0.5), (arguments.retrofit, 0.8), (arguments.retrofit, 0.6)):
        report_batches(tarry.load(folder, weights="int8", device="cpu"), budget, arguments)
    for method in ("mod", "sdt", "stt", "early-exit"):
        report_batches(with_untrained_routers(base, method, text), 0.77, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("retrofit")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batches", metavar="CHANNELS", help="a retrofit of the same model with channel routing")
    arguments = parser.parse_args()
    base = tarry.load(arguments.retrofit, weights="float32", device="cpu")
    text = torch.tensor(base.tokenizer.encode(arguments.data.read_text(encoding="utf-8")))
    if arguments.batches:
        batches(arguments, base, text)
        return

    print("Time saved ÷ FLOPs saved, and the speed-up")
    print_header("", "budget", "prefill 512", "decode, batch 1", "batch 8", "batch 32")
    report(tarry.load(arguments.retrofit, weights="int8", device="cpu"), [0.8, 0.6], arguments)
    for method in ("sdt", "stt"):
        model = with_untrained_routers(base, method, text)
        report(model, [model.default_budget], arguments)


if __name__ == "__main__":
    main()

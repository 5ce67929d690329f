"""Benchmarks the looped methods, at sizes small enough for two CPU cores.

    python benchmarks/looping.py flops adaptive --train prose.jsonl --test wikitext2-test.txt --out runs/x

`adaptive` times decoding, and needs an idle machine.
"""

import torch
from common import NARROW, print_header, print_row, run_experiments, train_and_load

import tarry
from tarry.evaluation.scoring import score_rows
from tarry.study.bench import spread_rows


def held_out_rows(arguments, rows, length):
    return spread_rows(torch.tensor(list(arguments.test.read_bytes())), rows, length + 1)


def flops(arguments):
    """Prints loss against FLOPs, for models trained on the same tokens in the same order."""
    run = NARROW | {"context": 64, "steps": 400, "batch_size": 16, "layers": 4}
    rows = held_out_rows(arguments, 512, 64)

    def cell(name, method, **settings):
        score = score_rows(train_and_load(arguments, f"flops-{name}", method, arguments.train, **run | settings), rows)
        return f"{score.loss:.3f} at {score.flops_per_token / 1e6:.2f}"

    print("Dense, with three seeds:", ", ".join(cell(f"dense-{seed}", "dense", seed=seed) for seed in range(3)))
    print_header("loss at MFLOP per token", "2 repeats", "3 repeats", "5 repeats")
    for method in ("universal", "cotformer", "ln-cotformer", "pause"):
        unlooped = {"layers_before": 1} if method == "ln-cotformer" else {}
        print_row(f"`{method}`", *(cell(f"{method}-{n}", method, repeats=n, **unlooped) for n in (2, 3, 5)))
    print_row("`dense`, equally deep", *(cell(f"deep-{n}", "dense", layers=4 * n) for n in (2, 3, 5)))


def adaptive(arguments):
    """Prints loss and speed at each budget, when routers choose the passes and when all tokens take the first few."""
    shape = {"size": "medium", "layers": 3, "layers_before": 1, "repeats": 5, "context": 128}
    run = {"steps": 300, "batch_size": 8, "validation_tokens": 8192}
    model = train_and_load(arguments, "adaptive", "adaptive-cotformer", arguments.train, **shape | run)
    rows = held_out_rows(arguments, 128, 128)
    prefix = tarry.load(arguments.out / "adaptive", device="cpu", settings={"decide_by": "prefix"})
    budgets = [1.0, *(max(model.budget_range[0], (2 + passes) / 7) for passes in (4, 3, 2, 1))]
    timing = {"contexts": [64], "new_tokens": 64, "rounds": 15, "data": arguments.test, "path": "native"}
    by_router = tarry.bench(model, budgets, **timing)["rows"][1:]
    by_prefix = tarry.bench(prefix, budgets, **timing)["rows"][1:]
    print_header(
        "budget", "realised", "loss", "tokens/s", "time saved ÷ FLOPs saved", "in prefill", "prefix: loss", "speed-up"
    )
    for budget, routed, fixed in zip(budgets, by_router, by_prefix, strict=True):
        score, speed = score_rows(model, rows, budget), routed["decode"]
        shares_of_ideal = [routed[phase]["time_saved_per_flop_saved"] for phase in ("decode", "prefill")]
        print_row(
            f"{budget:.2f}",
            f"{score.budget_realised:.3f}",
            f"{score.loss:.3f}",
            f"{speed['tokens_per_second']['median']:.0f} ({speed['speed_up']['median']:.2f}×)",
            *(f"{share['median']:.2f}" if share else "" for share in shares_of_ideal),
            f"{score_rows(prefix, rows, budget).loss:.3f}",
            f"{fixed['decode']['speed_up']['median']:.2f}×",
        )


if __name__ == "__main__":
    run_experiments(__doc__, flops, adaptive)

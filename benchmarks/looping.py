"""The looped methods, at sizes that two cores allow.

    python benchmarks/looping.py flops adaptive task logic --train prose.jsonl --test wikitext2-test.txt --out runs/x

`adaptive` times decoding, and needs an idle machine.
"""

import torch
from common import NARROW, header, row, run_experiments, trained

import tarry
from tarry.evaluation.bench import spread_rows
from tarry.evaluation.scoring import score_rows

TASK, TASK_RUN = "task:hops,levels=1-2,length=12,examples=1000", {"steps": 600, "batch_size": 64}


def held_out_rows(arguments, rows, length):
    return spread_rows(torch.tensor(list(arguments.test.read_bytes())), rows, length + 1)


def flops(arguments):
    """Loss against counted work, on the same tokens in the same order."""
    run, rows = NARROW | {"context": 64, "steps": 400, "batch_size": 16, "layers": 4}, held_out_rows(arguments, 512, 64)

    def cell(name, method, **settings):
        score = score_rows(trained(arguments, f"flops-{name}", method, arguments.train, **run | settings), rows)
        return f"{score.loss:.3f} at {score.flops_per_token / 1e6:.2f}"

    print("Not repeated, with three seeds:", ", ".join(cell(f"dense-{seed}", "dense", seed=seed) for seed in range(3)))
    header("loss at MFLOP a token", "2 repeats", "3 repeats", "5 repeats")
    for method in ("universal", "cotformer", "ln-cotformer", "pause"):
        reserved = {"layers_before": 1} if method == "ln-cotformer" else {}
        row(f"`{method}`", *(cell(f"{method}-{n}", method, repeats=n, **reserved) for n in (2, 3, 5)))
    row("`dense`, as deep", *(cell(f"deep-{n}", "dense", layers=4 * n) for n in (2, 3, 5)))


def adaptive(arguments):
    """Loss and speed against the budget, by the routers and by a fixed prefix of the passes."""
    shape = {"size": "medium", "layers": 3, "layers_before": 1, "repeats": 5, "context": 128}
    run = {"steps": 300, "batch_size": 8, "validation_tokens": 8192}
    model, rows = (
        trained(arguments, "adaptive", "adaptive-cotformer", arguments.train, **shape | run),
        held_out_rows(arguments, 128, 128),
    )
    prefix = tarry.load(arguments.out / "adaptive", device="cpu", settings={"decide_by": "prefix"})
    budgets = [1.0, *(max(model.budget_range[0], (2 + passes) / 7) for passes in (4, 3, 2, 1))]
    timing = {"contexts": [64], "new_tokens": 64, "rounds": 15, "data": arguments.test, "path": "native"}
    by_router, by_prefix = (tarry.bench(own, budgets, **timing)["rows"][1:] for own in (model, prefix))
    header("budget", "realised", "loss", "tokens/s", "time ÷ FLOPs saved", "in prefill", "prefix: loss", "speed-up")
    for budget, routed, fixed in zip(budgets, by_router, by_prefix, strict=True):
        score, speed = score_rows(model, rows, budget), routed["decode"]
        kept = [routed[phase]["time_saved_per_flop_saved"] for phase in ("decode", "prefill")]
        row(
            f"{budget:.2f}",
            f"{score.budget_realised:.3f}",
            f"{score.loss:.3f}",
            f"{speed['tokens_per_second']['median']:.0f} ({speed['speed_up']['median']:.2f}×)",
            *(f"{own['median']:.2f}" if own else "" for own in kept),
            f"{score_rows(prefix, rows, budget).loss:.3f}",
            f"{fixed['decode']['speed_up']['median']:.2f}×",
        )


def task(arguments):
    """One layer, with and without a loop, beside a model that has the depth without sharing weights."""
    entrants = {
        "`dense`, 1 layer": ("dense", {"layers": 1}),
        "`universal`, 1 × 4": ("universal", {"layers": 1, "repeats": 4}),
        "`cotformer`, 1 × 4": ("cotformer", {"layers": 1, "repeats": 4}),
        "`dense`, 4 layers": ("dense", {"layers": 4}),
    }
    header("accuracy for each seed", "parameters", "1 hop", "2 hops", "2 hops, twice the length")
    for title, (method, settings) in entrants.items():
        scores = []
        for seed in range(arguments.seeds):
            name, run = f"task-{method}-{settings['layers']}-{seed}", NARROW | TASK_RUN | settings
            scores.append(
                tarry.evaluate(model := trained(arguments, name, method, TASK, seed=seed, **run), TASK).levels
            )
        cells = (", ".join(f"{100 * own[level]['accuracy']:.1f}" for own in scores) for level in (0, 1, 3))
        row(title, f"{sum(weight.numel() for weight in model.parameters()):,}", *cells)


def logic(arguments):
    """Trained on up to 6 operators, and tested on up to 12."""
    run, levels = NARROW | {"steps": 1200, "batch_size": 32, "layers": 4}, (2, 4, 6, 7, 8, 10, 12)
    experts = {"experts": 4, "attention_experts": 4}
    header("accuracy by operators", *map(str, levels), "budget")
    for method, settings in {"dense": {}, "universal": {"layers": 1, "repeats": 4}, "sut": experts}.items():
        model = trained(arguments, f"logic-{method}", method, "task:logic", **run | settings)
        for budget in (None, 0.7) if method == "sut" else (None,):
            score = tarry.evaluate(model, "task:logic,examples=500", budget=budget)
            cells = (f"{100 * score.levels[level - 1]['accuracy']:.0f}" for level in levels)
            row(f"`{method}`", *cells, f"{score.budget_realised:.2f}")
    row("the commonest answer", *(f"{100 * score.levels[level - 1]['majority']:.0f}" for level in levels), "")


if __name__ == "__main__":
    run_experiments(__doc__, flops, adaptive, task, logic)

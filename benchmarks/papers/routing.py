"""Does routing by surprise beat routing without it? All models train from scratch on the same bytes, in the same order.

The routers run half of the tokens in alternate layers, and are scored causally at the cost of six dense layers.
"""

from experiment import print_table, run_experiment

from tarry.evaluation.scoring import score_rows

LENGTH, LAYERS, BUDGET = 256, 8, 0.75
SHARED = {"layers": LAYERS, "context": LENGTH, "steps": 2000, "batch_size": 16, "validation_tokens": 16_384}
CANDIDATES = {
    "dense, 6 layers": SHARED | {"method": "dense", "layers": 6},
    "random": SHARED | {"method": "random"},
    "MoD": SHARED | {"method": "mod"},
    "SDT": SHARED | {"method": "sdt"},
    "STT": SHARED | {"method": "stt"},
}


def measure(run):
    model = run.train(run.prose)
    rows, is_routed = run.rows(model, LENGTH), model.budget_range[0] < 1
    causal = score_rows(model, rows, BUDGET if is_routed else None)
    return {
        "loss": causal.loss,
        "flops": causal.flops_per_token,
        "budget": causal.budget_realised * model.config.shape.layers / LAYERS,
        "top-k loss": score_rows(model, rows, routing="teacher").loss,
    }


def report(results):
    baselines = ("dense, 6 layers", "random", "MoD")
    print_table(
        ["model", "budget", "MFLOP", "loss", *(f"minus {name}" for name in baselines), "top-k loss, not causal"],
        [
            [
                name,
                f"{results.mean(name, 'budget'):.3f}",
                f"{results.mean(name, 'flops') / 1e6:.2f}",
                results.interval(name, "loss"),
                *(results.difference(name, baseline, "loss") for baseline in baselines),
                f"{results.mean(name, 'top-k loss'):.3f}",
            ]
            for name in results
        ],
    )


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

"""Does routing by surprise beat routing without it? All models train from scratch on the same bytes, in the same order.

The routers work in alternate layers, and are scored causally at the cost of six dense layers. Each capacity is a half,
less what the router costs. SDT's and STT's other settings were chosen on validation text, at width 64.
"""

from experiment import print_table, run_experiment

from tarry.evaluation.scoring import score_rows

LENGTH, LAYERS, BUDGET = 128, 8, 0.75
SHARED = {"layers": LAYERS, "context": LENGTH, "steps": 1500, "batch_size": 32, "validation_tokens": 32_768}
SURPRISE = {"beta_schedule": "learned", "prediction_loss": 0.002}
CANDIDATES = {
    "dense, 6 layers": SHARED | {"method": "dense", "layers": 6},
    "random": SHARED | {"method": "random"},
    "MoD": SHARED | {"method": "mod", "capacity": 0.48},
    "SDT": SHARED | SURPRISE | {"method": "sdt", "capacity": 0.485, "decide_by": "gate"},
    "STT": SHARED | SURPRISE | {"method": "stt", "capacity": 0.46},
}


def measure(run):
    model = run.train(run.training_prose)
    rows, is_routed = run.rows(model, LENGTH), model.budget_range[0] < 1
    budget = BUDGET if is_routed else None
    causal = score_rows(model, rows, budget)
    return {
        "loss": causal.loss,
        "WikiText-2": score_rows(model, run.rows(model, LENGTH, text=run.wikitext), budget).loss,
        "flops": causal.flops_per_token,
        "budget": causal.budget_realised * model.config.shape.layers / LAYERS,
        "top-k loss": score_rows(model, rows, routing="teacher").loss,
    }


def report(results):
    baselines = ("dense, 6 layers", "random", "MoD")
    print_table(
        [
            "model",
            "budget",
            "MFLOP",
            "loss",
            *(f"minus {name}" for name in baselines),
            "by top-k, not causal",
            "on WikiText-2",
        ],
        [
            [
                name,
                f"{results.mean(name, 'budget'):.3f}",
                f"{results.mean(name, 'flops') / 1e6:.2f}",
                results.interval(name, "loss"),
                *(results.difference(name, baseline, "loss") for baseline in baselines),
                f"{results.mean(name, 'top-k loss'):.3f}",
                results.interval(name, "WikiText-2"),
            ]
            for name in results
        ],
    )


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

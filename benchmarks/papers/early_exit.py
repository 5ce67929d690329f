"""Does early exit beat a fixed depth? The exits train with the model, from scratch.

Each budget is compared with two fixed depths of the same mean cost: the model's own exits, and dense models.
"""

import numpy as np
import torch
import torch.nn.functional as F
from experiment import NARROW, difference, interval, print_table, run_experiment

from tarry.evaluation.scoring import score_rows
from tarry.model.core.policy import Policy

LENGTH, LAYERS, EXITS = 128, 8, [2, 4, 6]
BUDGETS = (0.45, 0.6, 0.75, 0.9)
SHARED = NARROW | {"context": LENGTH, "steps": 1000, "batch_size": 16, "validation_tokens": 16_384}
CANDIDATES = {
    "early exit": SHARED | {"method": "early-exit", "layers": LAYERS, "exits": EXITS},
    **{f"dense, {layers} layers": SHARED | {"method": "dense", "layers": layers} for layers in (*EXITS, LAYERS)},
}


@torch.no_grad()
def loss_at_fixed_exit(model, rows, index):
    """Every token leaves at this exit. The index after the last exit is the whole model."""
    thresholds = torch.where(torch.arange(len(EXITS)) < index, -torch.inf, torch.inf)
    losses = [
        F.cross_entropy(model.head(hidden), batch[:, 1:].flatten())
        for batch in rows.split(32)
        for hidden, _ in [model.run_pytorch(batch[:, :-1], None, Policy.from_thresholds(thresholds))]
    ]
    return torch.stack(losses).mean().item()


def measure(run):
    model = run.train(run.training_prose)
    rows = run.rows(model, LENGTH)
    if model.config.method == "dense":
        return {"loss": score_rows(model, rows).loss}
    scores = [score_rows(model, rows, budget) for budget in BUDGETS]
    return {
        "budgets": [score.budget_realised for score in scores],
        "losses": [score.loss for score in scores],
        "fixed exits": [loss_at_fixed_exit(model, rows, index) for index in range(len(EXITS) + 1)],
    }


def report(results):
    """A fixed depth between two measured ones is interpolated. A fixed exit is charged for its layers alone."""
    depths, rows = [layers / LAYERS for layers in (*EXITS, LAYERS)], []
    runs = results.by_candidate["early exit"]
    dense = {seed: [results.values(name, "loss").get(seed, np.nan) for name in list(CANDIDATES)[1:]] for seed in runs}
    for index, budget in enumerate(BUDGETS):
        points = {seed: (run["budgets"][index], run["losses"][index]) for seed, run in runs.items()}
        rows.append(
            [
                budget,
                f"{np.mean([cost for cost, _ in points.values()]):.3f}",
                interval(loss for _, loss in points.values()),
                *(
                    difference(loss - np.interp(cost, depths, fixed[seed]) for seed, (cost, loss) in points.items())
                    for fixed in (results.values("early exit", "fixed exits"), dense)
                ),
            ]
        )
    print_table(["budget", "realised", "loss", "minus its own fixed exit", "minus a dense model"], rows)


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

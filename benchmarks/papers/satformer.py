"""Do SATFormer's gates help recall? Deep, narrow models train on prose mixed with recall of 32 pairs."""

from collections import defaultdict

import torch
from experiment import NARROW, difference, print_table, run_experiment
from recall_text import PROSE_BETWEEN, mixed_text, recall_accuracy

from tarry.evaluation.scoring import score_rows
from tarry.evaluation.windows import text_rows

LENGTH, GAP = 256, 64
SHARED = NARROW | {
    "heads": 2,
    "kv_heads": 2,
    "ffn_width": 128,
    "layers": 12,
    "context": LENGTH,
    "steps": 600,
    "batch_size": 8,
}
CANDIDATES = {
    "dense": SHARED | {"method": "dense"},
    "ResFormer": SHARED | {"method": "resformer"},
    "SATFormer": SHARED | {"method": "satformer"},
}


def gates_at_their_mean(model, text):
    """Returns a hook that replaces each head's gate by its mean over some of the training text."""
    gates = defaultdict(list)

    def collect(site, layout, values):
        if "value_gate" in values:
            gates[site].append(values["value_gate"])
        return {}

    score_rows(model, text_rows(model, text, LENGTH, 16_384), tap=collect)
    means = {site: torch.cat(values).mean(0) for site, values in gates.items()}

    def replace(site, layout, values):
        return {"value_gate": means[site].expand_as(values["value_gate"])} if "value_gate" in values else {}

    return replace


def measure(run):
    text = mixed_text(run)
    model = run.train(text)
    rows = run.rows(model, PROSE_BETWEEN, 65_536)  # Training never has more prose in one stretch.
    result = {"loss": score_rows(model, rows).loss, "recall": recall_accuracy(run, model, GAP)}
    result["recall as trained"] = recall_accuracy(run, model)
    if model.config.method == "satformer":
        hook = gates_at_their_mean(model, text)
        result["loss at the mean"] = score_rows(model, rows, tap=hook).loss
        result["recall at the mean"] = recall_accuracy(run, model, GAP, tap=hook)
    return result


def report(results):
    print_table(
        [
            "model",
            "recall as trained, %",
            "across prose",
            "minus dense",
            "minus ResFormer",
            "loss on prose",
            "minus dense",
            "minus ResFormer",
        ],
        [
            [name, results.interval(name, "recall as trained", 1)]
            + [
                cell
                for metric, digits in (("recall", 1), ("loss", 3))
                for cell in (
                    results.interval(name, metric, digits),
                    *(results.difference(name, baseline, metric, digits) for baseline in ("dense", "ResFormer")),
                )
            ]
            for name in results
        ],
    )

    def change(metric, digits):
        changes = results.values("SATFormer", lambda run: run[f"{metric} at the mean"] - run[metric])
        return difference(changes.values(), digits)

    recall, loss = change("recall", 1), change("loss", 3)
    print(f"\nHolding SATFormer's gates at their mean changes recall by {recall}, and the loss by {loss}.")


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=5)

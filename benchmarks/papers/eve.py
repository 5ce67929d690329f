"""Does EVE beat its deterministic twin where the twin overfits?

As in the paper, a small text is read many times between frozen pretrained embeddings, and the best epoch is kept.
The embeddings are those of a dense model that first trains on other prose.
"""

from dataclasses import replace

from experiment import print_table, run_experiment
from filelock import FileLock

from tarry.evaluation.uncertainty import MonteCarlo

LENGTH, TRAINING_BYTES, PASSES = 64, 140_000, 8
DONOR = {"method": "dense", "tokenizer": "bpe", "vocab_size": 2048, "tied": True, "layers": 2, "context": 128}
DONOR |= {"steps": 1000, "batch_size": 16}
SHARED = {"method": "eve", "layers": 3, "context": LENGTH, "batch_size": 16, "steps": 600}
SHARED |= {"keep_best": True, "validate_every": 40, "held_out": 0.15}
CANDIDATES = {
    "twin": SHARED | {"stochastic": False},
    "twin with dropout": SHARED | {"stochastic": False, "dropout": 0.3},
    "EVE, one sample": SHARED | {"training_samples": 1, "scoring_samples": 1},
    "EVE": SHARED,
}


def measure(run):
    donor, text = run.out / "donor", run.out / "small.txt"
    with FileLock(run.out / "donor.lock"):
        replace(run, seed=0).train(run.prose, donor, DONOR)
        if not text.exists():
            text.write_text((run.data / "tinyshakespeare.txt").read_text("utf-8")[:TRAINING_BYTES])
    model = run.train(text, settings=run.settings | {"frozen_embeddings": str(donor)})
    rest = (run.data / "tinyshakespeare.txt").read_text("utf-8")[TRAINING_BYTES:]
    rows = run.rows(
        model, LENGTH, 16_384, rest[: len(rest) // 2] if run.split == "validation" else rest[len(rest) // 2 :]
    )
    monte_carlo, curve = (
        MonteCarlo(model, PASSES if model.config.settings["eve"].stochastic else 1),
        run.curve("validation_loss"),
    )
    return monte_carlo.mean_metrics(rows) | {
        "overfitting": curve[max(curve)] - min(curve.values()),
        "best step": min(curve, key=curve.get),
    }


def report(results):
    print_table(
        [
            "model",
            "loss",
            "minus twin",
            "minus twin with dropout",
            "ECE",
            "minus twin",
            "CVaR-NLL",
            "minus twin",
            "overfitting",
            "best step",
        ],
        [
            [
                name,
                results.interval(name, "cross_entropy"),
                *(results.difference(name, baseline, "cross_entropy") for baseline in ("twin", "twin with dropout")),
                f"{results.mean(name, 'ece'):.3f}",
                results.difference(name, "twin", "ece"),
                f"{results.mean(name, 'cvar_nll'):.2f}",
                results.difference(name, "twin", "cvar_nll", 2),
                f"{results.mean(name, 'overfitting'):.2f}",
                f"{results.mean(name, 'best step'):.0f}",
            ]
            for name in results
        ],
    )


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=5)

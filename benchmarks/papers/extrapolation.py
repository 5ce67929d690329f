"""Do PaTH and stick-breaking attention extrapolate? Models train on rows of 128 bytes and score longer ones."""

from experiment import difference, print_table, run_experiment

from tarry.evaluation.scoring import score_rows

LENGTHS = (128, 512, 1024)
SHARED = {"context": 1024, "sequence_length": 128, "steps": 800, "batch_size": 16}
CANDIDATES = {
    "RoPE": SHARED | {"method": "dense"},
    "PaTH": SHARED | {"method": "path"},
    "stick-breaking": SHARED | {"method": "stick-breaking"},
}


def measure(run):
    model = run.train(run.training_prose)
    rows = run.rows(model, LENGTHS[-1], 65_536)
    # Every length scores the same targets.
    windows = {length: rows.unfold(1, length + 1, length).flatten(0, 1) for length in LENGTHS}
    return {f"loss at {length}": score_rows(model, windows[length]).loss for length in LENGTHS}


def report(results):
    losses = [f"loss at {length}" for length in LENGTHS]
    print_table(
        ["mixer", *losses, "minus RoPE, at 128", "at 1024", "its loss at 1024 minus at 128"],
        [
            [
                name,
                *(results.interval(name, loss) for loss in losses),
                *(results.difference(name, "RoPE", loss) for loss in (losses[0], losses[-1])),
                difference(results.values(name, lambda run: run[losses[-1]] - run[losses[0]]).values()),
            ]
            for name in results
        ],
    )


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

"""Does CoTFormer beat the Block Universal Transformer, and a dense model with the same weights?

The task is p-hop induction, which needs depth.
"""

from experiment import NARROW, print_table, run_experiment

TASK, HOPS = "task:hops,levels=1-4,length=16", (1, 2, 3, 4)
SHARED = NARROW | {"layers": 2, "steps": 2500, "batch_size": 64, "validate_every": 500, "validation_tokens": 16_384}
CANDIDATES = {
    "dense": SHARED | {"method": "dense"},
    "Block Universal": SHARED | {"method": "universal", "repeats": 2},
    "CoTFormer": SHARED | {"method": "cotformer", "repeats": 2},
}


def measure(run):
    model = run.train(TASK)
    by_hops = [run.accuracy(model, TASK, hops) for hops in HOPS]
    curve = {str(step): 100 * accuracy for step, accuracy in run.curve("accuracy").items()}
    return {"accuracy": sum(by_hops) / len(HOPS), "by hops": by_hops, "curve": curve}


def report(results):
    steps = list(next(iter(results.values(next(iter(results)), "curve").values())))
    baselines = ("dense", "Block Universal")
    print_table(
        ["accuracy, %", f"validation, step {steps[0]}", *steps[1:], "test", *(f"minus {name}" for name in baselines)],
        [
            [
                name,
                *(f"{results.mean(name, lambda run, step=step: run['curve'][step]):.0f}" for step in steps),
                results.interval(name, "accuracy", 1),
                *(results.difference(name, baseline, "accuracy", 1) for baseline in baselines),
            ]
            for name in results
        ],
    )


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=5)

"""Does KL-guided selection find the layers that a hybrid needs?

Each seed trains a teacher of 8 layers on prose mixed with recall, and aligns one all-linear student. Every selector
starts from that student, keeps softmax attention in 2 layers, and is followed by the same distillation.
"""

from experiment import NARROW, print_table, run_experiment
from filelock import FileLock
from recall_text import mixed_text, recall_accuracy

import tarry
from tarry.evaluation.scoring import score_rows

LENGTH = 256
TEACHER = NARROW | {
    "method": "dense",
    "heads": 2,
    "kv_heads": 2,
    "ffn_width": 128,
    "layers": 8,
    "context": LENGTH,
    "steps": 800,
    "batch_size": 8,
}
SHARED = {"keep": 2, "steps": 100, "calibration_tokens": 8192}
CANDIDATES = {
    "even spacing": SHARED | {"selection": "even"},
    "untrained swaps": SHARED | {"swap_steps": 0},
    "trained swaps": SHARED,
}


def measure(run):
    text, teacher_folder, aligned = (
        mixed_text(run),
        *(run.out / f"{name}-{run.seed}" for name in ("teacher", "aligned")),
    )
    common = {"data": text, "seed": run.seed, "device": "cpu", "validate_every": 0}
    with FileLock(f"{teacher_folder}.lock"):
        teacher = run.train(text, teacher_folder, TEACHER)
        tarry.retrofit(teacher_folder, "hybrid", out=aligned, keep=0, steps=0, **common)
    settings = {"selection": "kl", "aligned": str(aligned)} | run.settings  # The paper's selector is not the default.
    result = tarry.retrofit(teacher_folder, "hybrid", out=run.folder, **common, **settings)
    model = tarry.load(run.folder, device="cpu")
    return {
        "layers": result["kept_layers"],
        "scores": result["layer_scores"],
        "recall": recall_accuracy(run, model),
        "teacher's recall": recall_accuracy(run, teacher),
        "loss": score_rows(model, run.rows(model, LENGTH, 65_536)).loss,
    }


def report(results):
    print_table(
        ["selector", "layers kept, by seed", "recall, %", "minus even", "loss on prose", "minus even"],
        [
            [
                name,
                "; ".join(" ".join(map(str, layers)) for layers in results.values(name, "layers").values()),
                results.interval(name, "recall", 1),
                results.difference(name, "even spacing", "recall", 1),
                results.interval(name, "loss"),
                results.difference(name, "even spacing", "loss"),
            ]
            for name in results
        ],
    )
    print("\nThe teachers recall", results.interval(next(iter(results)), "teacher's recall", 1))


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=5)

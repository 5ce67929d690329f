"""Is implicit reasoning best at a middle size, and does that size grow with the graph's search entropy?

Models of several widths train on a knowledge graph's triples, and complete unseen triples that hidden rules imply.
Each seed has its own graph.
"""

from experiment import print_table, run_experiment

from tarry.data.tasks import find_task
from tarry.data.tasks.entropy import search_entropy
from tarry.evaluation.answers import score_answers

ENTITIES, WIDTHS = (300, 600, 1200), (4, 8, 16, 24, 32, 64)
CANDIDATES = {
    f"{entities} entities, width {width}": {
        "entities": entities,
        **{"method": "dense", "layers": 2, "heads": 2, "kv_heads": 2, "width": width, "ffn_width": 2 * width},
        **{"steps": 1500, "batch_size": 128},
    }
    for entities in ENTITIES
    for width in WIDTHS
}


def measure(run):
    settings = dict(run.settings)
    entities = settings.pop("entities")
    task = f"task:graph,entities={entities},triples={6 * entities},seed={run.seed}"
    model = run.train(task, settings=settings)
    return {
        "loss": score_answers(model, run.examples(model, task, 1)).loss,
        "validation loss": run.curve("validation_loss")[settings["steps"]],
        "parameters": sum(weight.numel() for weight in model.blocks.parameters()),
        "search entropy": search_entropy(find_task(task).knowledge.splits["training"]),
    }


def report(results):
    rows = []
    for entities in ENTITIES:
        names = [name for name in results if name.startswith(f"{entities} ")]
        if not names:
            continue
        best = min(names, key=lambda name: results.mean(name, "validation loss"))
        entropy, parameters = results.mean(best, "search entropy"), results.mean(best, "parameters")
        rows.append(
            [
                f"{entities:,}",
                f"{entropy:,.0f}",
                *(f"{results.mean(name, 'loss'):.2f}" for name in names),
                best.split()[-1],
                *(results.difference(name, best, "loss", 2) for name in (names[0], names[-1])),
                f"{parameters / entropy:.1f}",
            ]
        )
    widths = [f"loss at width {WIDTHS[0]}", *WIDTHS[1:]]
    gaps = ["narrowest minus best", "widest minus best"]
    print_table(["entities", "search entropy, bits", *widths, "best width", *gaps, "its parameters per bit"], rows)


if __name__ == "__main__":
    run_experiment(__doc__, CANDIDATES, measure, report, seeds=3)

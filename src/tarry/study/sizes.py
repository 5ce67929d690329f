"""`tarry.sweep_sizes` finds the smallest model that is as good as any larger one (arXiv 2504.03635)."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tarry.checkpoint.loading import load_decoder
from tarry.data.sources import Paths
from tarry.data.tasks import find_task
from tarry.devices import with_autograd
from tarry.errors import TarryError
from tarry.evaluation.evaluate import evaluate
from tarry.model.config import ModelConfig
from tarry.settings import flatten, last_value
from tarry.study.plan import Candidate, keys_by_full_name
from tarry.study.unused import refuse_unused_by_all
from tarry.training.folder import RunFolder
from tarry.training.run import train
from tarry.training.setup import open_source
from tarry.training.unused import has_begun, unused_in_run

DEFAULT_SIZES = ("16x2", "32x2", "64x2", "128x2")
HEAD_SIZE = 64
SHAPE_SETTINGS = {"size", "width", "layers", "heads", "kv_heads", "ffn_width"}


@with_autograd
def sweep_sizes(
    data: Paths,
    *,
    out: str | Path,
    sizes: Sequence[str] | None = None,
    method: str | None = None,
    tolerance: float = 0.01,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> dict[str, Any]:
    """Trains each size, written WIDTHxLAYERS, in its own folder under `out`. Repeating the call resumes it.

    A size is sufficient if its best validation loss, at any step, is within `tolerance` of the best of all sizes.
    On a task, each finished model is also tested.
    """
    settings = {"train.parallel": "none", **(settings or {}), **more_settings}
    if conflicts := SHAPE_SETTINGS & {key.rpartition(".")[2] for key, _ in flatten(settings)}:
        raise TarryError(f"{min(conflicts)} is set by the sizes; leave it out")
    if not tolerance >= 0:
        raise TarryError(f"tolerance cannot be {tolerance}; give 0 or more")
    shapes = {size: _parse_size(size) for size in sizes or DEFAULT_SIZES}
    method = method or last_value(settings, "train.method", "dense")
    ModelConfig.sections(method)  # This refuses a method that is not the decoder's.
    given_as = keys_by_full_name(dict(flatten(settings)), method)
    candidates = [Candidate(size, method, settings | shape, {}, given_as=given_as) for size, shape in shapes.items()]
    for candidate in candidates:  # Every size is validated before any is trained.
        candidate.validate()
    source = open_source(data, candidates[0].train_settings, candidates[0].data_settings)
    unused = [unused_in_run(candidate.config, candidate.train_settings, source) for candidate in candidates]
    refuse_unused_by_all(candidates, unused, lambda candidate: has_begun(Path(out) / candidate.name))

    rows = []
    for size, shape in shapes.items():
        result = train(
            method, data=data, out=Path(out) / size, progress=progress, settings=settings | shape, allow_unused=True
        )
        folder = Path(result["folder"])
        model = load_decoder(
            folder, "a sweep of sizes", weights="float32", device=last_value(settings, "train.device", "auto")
        )
        validations = [line for line in RunFolder(folder).metrics() if "validation_loss" in line]
        best = min(validations, key=lambda line: line["validation_loss"])
        test = evaluate(model, data) if find_task(data) else None
        non_embedding_weights = [*model.blocks.parameters(), *model.depth.parameters()]
        rows.append(
            {
                "size": size,
                "parameters": sum(weight.numel() for weight in non_embedding_weights),
                "validation_loss": best["validation_loss"],
                "best_step": best["step"],
                "test_loss": test and test.loss,
                "accuracy": test and test.accuracy,
                "graph": test and test.graph,
            }
        )
    rows.sort(key=lambda row: row["parameters"])
    lowest = min(row["validation_loss"] for row in rows)
    smallest = next(row["size"] for row in rows if row["validation_loss"] <= lowest + tolerance)
    return {"method": method, "sizes": rows, "tolerance": tolerance, "smallest_sufficient": smallest}


def _parse_size(size: str) -> dict[str, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size)):
        raise TarryError(f"the size {size!r} is not WIDTHxLAYERS; write it as 64x2")
    width, layers = map(int, match.groups())
    if width % (HEAD_SIZE if width > HEAD_SIZE else 2):
        raise TarryError(f"the size {size} needs a width that is even and at most {HEAD_SIZE}, or a multiple of that")
    heads = max(1, width // HEAD_SIZE)
    return {"width": width, "layers": layers, "heads": heads, "kv_heads": heads, "ffn_width": 2 * width}

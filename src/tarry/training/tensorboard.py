"""Copy the lines of a run's metrics.jsonl to TensorBoard."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tarry.errors import require

SITE_KEYS = ("layer", "repeat", "step")  # In a layer's metrics, these keys say where in the model they were measured.


def require_summary_writer() -> Any:
    return require("torch.utils.tensorboard", "tensorboard", "to log for TensorBoard").SummaryWriter


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # Old logs may hold steps that a resumed run repeats.
        self._writer = require_summary_writer()(str(folder), purge_step=0, flush_secs=10)

    def log(self, metrics: Mapping[str, Any]) -> None:
        phase = "validation" if "validation_loss" in metrics else "training"
        values_by_tag = {
            f"{phase}/{name.removeprefix('validation_')}": value for name, value in metrics.items() if name != "step"
        }
        for layer in metrics.get("layers", ()):
            site = " ".join(f"{key} {layer[key]}" for key in SITE_KEYS if key in layer)
            values_by_tag |= {f"{phase} {name}/{site}": value for name, value in layer.items() if name not in SITE_KEYS}
        for tag, value in values_by_tag.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(tag, value, metrics["step"])

    def close(self) -> None:
        self._writer.close()

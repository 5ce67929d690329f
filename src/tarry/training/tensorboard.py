"""A run's metrics, mirrored for TensorBoard."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tarry.errors import require

PLACE = ("layer", "repeat", "step")


def writer_type() -> Any:
    return require("torch.utils.tensorboard", "tensorboard", "to log for TensorBoard").SummaryWriter


class TensorBoardLogger:
    def __init__(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)  # it may hold steps that a resumed run takes again
        self._writer = writer_type()(str(folder), purge_step=0, flush_secs=10)

    def add(self, line: Mapping[str, Any]) -> None:
        phase = "validation" if "validation_loss" in line else "training"
        values = {f"{phase}/{name.removeprefix('validation_')}": x for name, x in line.items() if name != "step"}
        for layer in line.get("layers", ()):
            site = " ".join(f"{name} {layer[name]}" for name in PLACE if name in layer)
            values |= {f"{phase} {name}/{site}": x for name, x in layer.items() if name not in PLACE}
        for tag, value in values.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(tag, value, line["step"])

    def close(self) -> None:
        self._writer.close()

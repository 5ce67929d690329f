"""The checkpoint of an unfinished run: one file, or one that names the processes' shards and is written after them."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.tensors import SHARDS, fill, open_tensors, shard_paths, write_tensors
from tarry.errors import TarryError
from tarry.files import make_folder, replacing
from tarry.training.parallel import Parallelism
from tarry.training.process_group import ProcessGroup

OPTIMIZER_PREFIX = "optimizer/"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metrics: Path  # the log, whose length it records
    group: ProcessGroup

    def save(self, step: int, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], spread: Parallelism) -> None:
        """One move makes it the current one, so weights, optimiser and step can never be of different moments."""
        tensors = {format.CHECKPOINT_PREFIX + name: x for name, x in weights.items()}
        tensors |= {OPTIMIZER_PREFIX + name: x for name, x in state.items()}
        shards = []
        if (pieces := spread.pieces(tensors)) is not None:
            shards = shard_paths(self.path, step, self.group.size)
            self.group.each(partial(_write, shards[self.group.rank], pieces))
            tensors = {name: x for name, x in tensors.items() if name not in pieces}
        self.group.on_rank_zero(partial(self._commit, step, tensors, shards))

    def _commit(self, step: int, tensors: Mapping[str, Tensor], shards: list[Path]) -> None:
        with self.metrics.open("ab") as log:
            os.fsync(log.fileno())
            counted = {"shards": str(len(shards))} if shards else {}
            _write(self.path, tensors, step=str(step), metrics_bytes=str(log.tell()), **counted)
        for older in set(self.path.parent.glob(f"{SHARDS}*")) - {own.parent for own in shards}:
            shutil.rmtree(older)

    def restore(self, weights: Mapping[str, Tensor]) -> int:
        """Returns the steps done. Metrics of later steps are dropped: they come again."""
        step, logged = self.group.each(partial(self._read, weights))[0]
        if self.group.is_rank_zero:
            with self.metrics.open("ab") as log:
                log.truncate(min(logged, log.tell()))
        return step

    def _read(self, weights: Mapping[str, Tensor]) -> tuple[int, int]:
        if not self.path.exists():
            return 0, 0
        try:
            fill(weights, [self.path], format.name_in_checkpoint)
        except TarryError as error:
            cause = str(error).partition("; ")[0]
            raise TarryError(f"{cause}; restore the checkpoint, or delete it to start over") from error
        with open_tensors(self.path) as file:
            return int(file.metadata()["step"]), int(file.metadata()["metrics_bytes"])

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, since a process may keep only a part of each."""
        if self.path.exists():
            with open_tensors(self.path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name.startswith(OPTIMIZER_PREFIX):
                        yield name.removeprefix(OPTIMIZER_PREFIX), file.get_tensor(name)


def _write(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    make_folder(path.parent)
    with replacing(path) as unfinished:
        write_tensors(unfinished, tensors, **metadata)

"""The checkpoint of an unfinished run: its weights, optimiser state and step.

It is one file. Under FSDP each process first writes a shard, and the main file, which points to them, is written last.
"""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.tensors import SHARDS, fill, open_tensors, save_tensors, shard_paths
from tarry.errors import TarryError
from tarry.training.parallel import Parallelism
from tarry.training.process_group import ProcessGroup

OPTIMIZER_PREFIX = "optimizer/"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metrics_path: Path  # A checkpoint records this log's length, so that resuming can drop later lines.
    group: ProcessGroup

    def save(
        self, step: int, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor], parallelism: Parallelism
    ) -> None:
        """Replace the checkpoint by one atomic rename, so that weights and optimiser state are always of one step."""
        tensors = {format.CHECKPOINT_PREFIX + name: tensor for name, tensor in weights.items()}
        tensors |= {OPTIMIZER_PREFIX + name: tensor for name, tensor in optimizer_state.items()}
        shard_files = []
        local_shard = parallelism.checkpoint_shard(tensors)
        if local_shard is not None:
            shard_files = shard_paths(self.path, step, self.group.size)
            self.group.on_every_rank(partial(save_tensors, shard_files[self.group.rank], local_shard))
            tensors = {name: tensor for name, tensor in tensors.items() if name not in local_shard}
        self.group.on_rank_zero(partial(self._commit, step, tensors, shard_files))

    def _commit(self, step: int, tensors: Mapping[str, Tensor], shard_files: list[Path]) -> None:
        """Write the main file, and then delete the shards of earlier checkpoints."""
        with self.metrics_path.open("ab") as log:
            os.fsync(log.fileno())
            metadata = {"step": str(step), "metrics_bytes": str(log.tell())}
            if shard_files:
                metadata["shards"] = str(len(shard_files))
            save_tensors(self.path, tensors, **metadata)
        current_folders = {file.parent for file in shard_files}
        for stale_folder in set(self.path.parent.glob(f"{SHARDS}*")) - current_folders:
            shutil.rmtree(stale_folder)

    def restore(self, weights: Mapping[str, Tensor]) -> int:
        """Load the weights in place, and return the number of steps done, which is 0 without a checkpoint.

        The metrics of later steps are dropped, because those steps will run again.
        """
        steps_done, metrics_bytes = self.group.on_every_rank(partial(self._load_weights, weights))[0]
        if self.group.is_rank_zero:
            with self.metrics_path.open("ab") as log:
                log.truncate(min(metrics_bytes, log.tell()))
        return steps_done

    def _load_weights(self, weights: Mapping[str, Tensor]) -> tuple[int, int]:
        """Returns the checkpoint's step, and the length of the metrics log at that step."""
        if not self.path.exists():
            return 0, 0
        try:
            fill(weights, [self.path], format.names_in_checkpoint)
        except TarryError as error:
            cause = str(error).partition("; ")[0]
            raise TarryError(f"{cause}; restore the checkpoint, or delete it to start over") from error
        with open_tensors(self.path) as file:
            return int(file.metadata()["step"]), int(file.metadata()["metrics_bytes"])

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors one at a time, since a process may have room only for its shard of each."""
        if self.path.exists():
            with open_tensors(self.path) as file:
                for name in file.keys():  # noqa: SIM118
                    if name.startswith(OPTIMIZER_PREFIX):
                        yield name.removeprefix(OPTIMIZER_PREFIX), file.get_tensor(name)

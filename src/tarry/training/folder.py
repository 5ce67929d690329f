"""A run's folder: whose it is, its checkpoint, its metrics and its result."""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.format import RUN
from tarry.checkpoint.tensors import fill, open_tensors, write_tensors
from tarry.data.sources import RUN_MARK
from tarry.errors import TarryError
from tarry.files import PARTIAL, make_folder, read_json, replacing, write_json
from tarry.settings import flatten

logger = logging.getLogger(__name__)

TOKENS = "tokens.bin"
SAMPLE = "sample.jsonl"  # text that a model wrote for its own retrofit
METRICS = "metrics.jsonl"
SCRATCH = "unfinished-"
OPTIMIZER_PREFIX = "optimizer/"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens = path / TOKENS
        self.record: dict[str, Any] = read_json(path / RUN) if (path / RUN).exists() else {}
        self._checkpoint = path / format.CHECKPOINT

    @staticmethod
    @contextmanager
    def claim(path: Path, identity: Mapping[str, Any]) -> Iterator[RunFolder]:
        """Lock a folder that is new, or that holds the run with this identity."""
        path = path.expanduser()
        made = [folder for folder in (path, *path.parents) if not folder.exists()]
        make_folder(path)
        RunFolder(path)._check_owner(identity)  # before the lock file, which would litter a stranger's folder
        lock = FileLock(path / RUN_MARK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise TarryError(f"another run is using {path}; wait for it, or choose another folder") from None
        except OSError as error:
            raise TarryError(f"cannot write in {path}: {error.strerror}; choose another folder") from error
        try:
            folder = RunFolder(path)
            folder._check_owner(identity)
            folder.record["identity"] = identity
            if not (path / RUN).exists():  # of a run that was killed before it said which it was
                (path / SAMPLE).unlink(missing_ok=True)
            yield folder
        finally:
            if not (path / RUN).exists():  # refused before it began
                for name in (TOKENS, SAMPLE, RUN_MARK):
                    (path / name).unlink(missing_ok=True)
            lock.release()
            for new in made:
                with suppress(OSError):  # unless something is in it
                    new.rmdir()

    def _check_owner(self, identity: Mapping[str, Any]) -> None:
        if not self.record:
            # What a run leaves if it is killed before it has written its record.
            names = {entry.name.removesuffix(PARTIAL) for entry in self.path.iterdir()}
            if names and (RUN_MARK not in names or names - {RUN_MARK, TOKENS, SAMPLE, RUN}):
                raise TarryError(f"{self.path} holds other files; choose a new or empty folder")
            return
        theirs, ours = (dict(flatten(json.loads(json.dumps(x)))) for x in (self.record.get("identity", {}), identity))
        for key in ours | theirs:
            if theirs.get(key) != ours.get(key):
                raise TarryError(
                    f"{self.path} holds another run: its {key} is {theirs.get(key)!r}, not {ours.get(key)!r}; "
                    "repeat its command to resume it, or choose another folder"
                )

    def note(self, **entries: Any) -> None:
        self.record |= entries
        write_json(self.path / RUN, self.record)

    def scratch(self, name: str) -> Path:
        """A file that is removed when the run finishes."""
        return self.path / (SCRATCH + name)

    def inner(self, name: str) -> RunFolder:
        """For the checkpoints of a loop within the stage of this name. It goes when that stage is done."""
        make_folder(path := self.scratch(name))
        return RunFolder(path)

    def stage(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The result of a long computation, which a resumed run reads instead of repeating."""
        path = self.scratch(f"{name}.safetensors")
        with suppress(TarryError), open_tensors(path) as file:  # missing or damaged: compute it
            return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        tensors = {key: tensor.cpu() for key, tensor in compute().items()}
        with replacing(path) as partial:
            write_tensors(partial, tensors)
        shutil.rmtree(self.scratch(name), ignore_errors=True)
        return tensors

    def log(self, **metrics: Any) -> None:
        try:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")
        except OSError as error:
            raise TarryError(f"cannot write {self.path / METRICS}: {error.strerror}") from error

    def metrics(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in (self.path / METRICS).read_bytes().splitlines()]
        except (OSError, ValueError) as error:
            raise TarryError(f"{self.path / METRICS} is missing or damaged; restore it, or delete the run") from error

    def save_checkpoint(self, step: int, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        """One file, so that weights, optimiser and step can never be of different moments."""
        tensors = {format.CHECKPOINT_PREFIX + name: x for name, x in weights.items()}
        tensors |= {OPTIMIZER_PREFIX + name: x for name, x in optimizer_state.items()}
        with (self.path / METRICS).open("ab") as metrics, replacing(self._checkpoint) as partial:
            os.fsync(metrics.fileno())
            write_tensors(partial, tensors, step=str(step), metrics_bytes=str(metrics.tell()))

    def restore_checkpoint(self, weights: Mapping[str, Tensor]) -> tuple[int, dict[str, Tensor]]:
        """Returns the steps done and the optimiser's state. Metrics of later steps are dropped: they come again."""
        step, logged, state = 0, 0, {}
        if self._checkpoint.exists():
            try:
                fill(weights, [self._checkpoint], format.name_in_checkpoint)
            except TarryError as error:
                raise TarryError(f"{str(error).partition('; ')[0]}; restore it, or delete it to start over") from error
            with open_tensors(self._checkpoint) as file:
                step, logged = int(file.metadata()["step"]), int(file.metadata()["metrics_bytes"])
                names = [name for name in file.keys() if name.startswith(OPTIMIZER_PREFIX)]  # noqa: SIM118
                state = {name.removeprefix(OPTIMIZER_PREFIX): file.get_tensor(name) for name in names}
        with (self.path / METRICS).open("ab") as metrics:
            metrics.truncate(min(logged, metrics.tell()))
        return step, state

    def is_finished(self) -> bool:
        return "result" in self.record and (self.path / format.WEIGHTS).exists()

    def result(self) -> dict[str, Any] | None:
        """What the run reported, if it has finished and its model is still whole."""
        if "result" not in self.record:
            return None
        with open_tensors(self.path / format.WEIGHTS):
            self.tidy()
        logger.warning("%s has already finished", self.path)
        return self.record["result"]

    def finish(self, result: dict[str, Any]) -> None:
        self.note(result=result)
        self.tidy()

    def tidy(self) -> None:
        # The last is safetensors' own temporary file, which a kill leaves behind.
        for pattern in (format.CHECKPOINT, TOKENS, f"{SCRATCH}*", f"*{PARTIAL}", ".tmp??????"):
            for path in self.path.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

"""A run's folder, with its lock, record (run.json), checkpoint, metrics and result.

The record holds the run's identity: the settings, and the fingerprints of the data and the base model, that decide what
it learns. A run with the same identity resumes in the folder, and any other is refused.
"""

from __future__ import annotations

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from tarry.checkpoint import adapter, format
from tarry.checkpoint.format import RUN
from tarry.checkpoint.tensors import SCRATCH, open_tensors, save_tensors
from tarry.data.locating import RUN_MARK
from tarry.errors import TarryError
from tarry.files import PARTIAL, make_folder, read_json, write_json
from tarry.settings import flatten
from tarry.training.checkpoint import Checkpoint
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup
from tarry.training.tensorboard import TensorBoardLogger

logger = logging.getLogger(__name__)

DEFAULTS_VERSION = 3  # A record without one has version 1; see changed_defaults.py.
TOKENS = "tokens.bin"
SAMPLE = "sample.jsonl"  # the text that a model generates when a retrofit is given no data
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
SAFETENSORS_TEMPORARY = ".tmp??????"  # safetensors leaves such a file behind if it is killed while writing.


class RunFolder:
    """Every process of a run reads the folder, and rank 0 writes it."""

    def __init__(self, path: Path, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.path, self.group = path, group
        self.tokens_path = path / TOKENS
        self.checkpoint = Checkpoint(path / format.CHECKPOINT, path / METRICS, group)
        self.record: dict[str, Any] = read_json(path / RUN) if (path / RUN).exists() else {}
        for key in ("identity", "result"):
            if not isinstance(self.record.get(key, {}), dict):
                raise TarryError(f"{path / RUN} is damaged (its {key} is no JSON object); restore it from a copy")
        self._is_claimed = False
        self._tensorboard: TensorBoardLogger | None = None

    @staticmethod
    def recorded_text_identity(path: Path) -> Any:
        """Returns the fingerprint of the text that the folder's run trains on, or None if the folder has no run."""
        return RunFolder(path.expanduser()).record.get("identity", {}).get("text")

    @staticmethod
    @contextmanager
    def claim(path: Path, identity: Mapping[str, Any], group: ProcessGroup = SINGLE_PROCESS) -> Iterator[RunFolder]:
        """Lock a folder for a run. It must be new or empty, or hold a run with the same identity."""
        path = path.expanduser()
        with ExitStack() as stack:
            group.on_rank_zero(lambda: stack.enter_context(RunFolder._lock(path, identity)))
            if not all(group.gather((path / RUN_MARK).exists())):
                raise TarryError(f"not every process sees {path}; choose a folder that all the machines share")
            folder = RunFolder(path, group)
            folder.record = (folder.record or {"defaults_version": DEFAULTS_VERSION}) | {"identity": identity}
            folder._is_claimed = True
            yield folder

    @staticmethod
    @contextmanager
    def _lock(path: Path, identity: Mapping[str, Any]) -> Iterator[None]:
        new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
        make_folder(path)
        # This check comes before the lock, so that no lock file is left in a folder that belongs to something else.
        RunFolder(path)._check_identity(identity)
        lock = FileLock(path / RUN_MARK, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise TarryError(f"another run is using {path}; wait for it, or choose another folder") from None
        except OSError as error:
            raise TarryError(f"cannot write in {path}: {error.strerror}; choose another folder") from error
        try:
            RunFolder(path)._check_identity(identity)  # Another run may have written here before we had the lock.
            if not (path / RUN).exists():  # Without a record, nothing says which model generated this text.
                (path / SAMPLE).unlink(missing_ok=True)
            yield
        finally:
            if not (path / RUN).exists():  # A run that fails before it writes its record leaves nothing behind.
                for name in (TOKENS, SAMPLE, RUN_MARK):
                    with suppress(PermissionError):  # Windows cannot delete an open file.
                        (path / name).unlink(missing_ok=True)
            lock.release()
            if os.name == "nt" and (path / RUN).exists():  # There, releasing the lock removes its file.
                (path / RUN_MARK).touch()
            for folder in new_folders:
                with suppress(OSError):  # Only empty folders are removed.
                    folder.rmdir()

    def _check_identity(self, identity: Mapping[str, Any]) -> None:
        """Refuse a folder that holds another run, or files that no run wrote."""
        if not self.record:
            # A run that is killed before it writes its record leaves the lock file, and at most these others.
            names = {entry.name.removesuffix(PARTIAL) for entry in self.path.iterdir()}
            if names and (RUN_MARK not in names or names - {RUN_MARK, TOKENS, SAMPLE, RUN}):
                raise TarryError(f"{self.path} holds other files; choose a new or empty folder")
            return
        recorded, requested = _as_flat_json(self.record.get("identity", {})), _as_flat_json(identity)
        for key in requested | recorded:
            if recorded.get(key) != requested.get(key):
                raise TarryError(
                    f"{self.path} holds another run: its {key} is {recorded.get(key)!r}, not {requested.get(key)!r}; "
                    "repeat its command to resume it, or choose another folder"
                )

    def update_record(self, **entries: Any) -> None:
        """Add entries to the record, and write it."""
        self.record |= entries
        if self.group.is_rank_zero:
            write_json(self.path / RUN, self.record)

    def scratch(self, name: str) -> Path:
        """Returns the path of a temporary file or folder, which is removed when the run finishes."""
        return self.path / (SCRATCH + name)

    def stage_folder(self, name: str) -> RunFolder:
        """Make a temporary run folder for the training within a stage. It is removed when that stage is done."""
        path = self.scratch(name)
        make_folder(path)
        return RunFolder(path, self.group)

    def cached_stage(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Run a long computation and store its result, so that a resumed run loads it instead."""
        path = self.scratch(f"{name}.safetensors")

        def load() -> dict[str, Tensor] | None:
            with suppress(TarryError), open_tensors(path) as file:  # A missing or damaged file is computed again.
                return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return None

        def store(computed: Mapping[str, Tensor]) -> dict[str, Tensor]:
            tensors = {key: tensor.cpu() for key, tensor in computed.items()}
            save_tensors(path, tensors)
            shutil.rmtree(self.scratch(name), ignore_errors=True)
            return tensors

        if (stored := self.group.on_rank_zero(load)) is not None:
            return stored
        # Every process computes, because the stage may train across all of them. All continue with rank 0's result.
        return self.group.on_rank_zero(partial(store, compute()))

    def log(self, **metrics: Any) -> None:
        if not self.group.is_rank_zero:
            return
        if self._tensorboard is not None:
            self._tensorboard.log(metrics)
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

    def start_tensorboard(self) -> None:
        """Copy the metrics so far to TensorBoard, and log later ones there too. Inner folders do not log there."""
        if self.group.is_rank_zero and self._is_claimed:
            self._tensorboard = TensorBoardLogger(self.path / TENSORBOARD)
            for line in self.metrics():
                self._tensorboard.log(line)

    def is_finished(self) -> bool:
        return "result" in self.record and self._weights_path().exists()

    def _weights_path(self) -> Path:
        return self.path / (adapter.WEIGHTS if (self.path / adapter.CONFIG).exists() else format.WEIGHTS)

    def result(self, form: type) -> dict[str, Any] | None:
        """Returns the run's result, or None if it has not finished.

        It raises if the saved weights are damaged, or if the result lacks the fields of the dataclass `form`.
        """
        return self.group.on_rank_zero(partial(self._checked_result, form))

    def _checked_result(self, form: type) -> dict[str, Any] | None:
        if "result" not in self.record:
            return None
        try:
            TypeAdapter(form).validate_json(json.dumps(self.record["result"]), strict=True)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise TarryError(
                f"{self.path / RUN} is damaged (at {field} of its result); restore it from a copy"
            ) from None
        with open_tensors(self._weights_path()):  # The checkpoint is deleted only if the weights are intact.
            self.remove_temporary_files()
        logger.warning("%s has already finished", self.path)
        return self.record["result"]

    def finish(self, result: dict[str, Any]) -> None:
        self.update_record(result=result)
        self.remove_temporary_files()

    def remove_temporary_files(self) -> None:
        """Delete the files that only an unfinished run needs."""
        for pattern in (format.CHECKPOINT, TOKENS, f"{SCRATCH}*", f"*{PARTIAL}", SAFETENSORS_TEMPORARY):
            for path in self.path.glob(pattern):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    with suppress(PermissionError):  # Windows keeps the mapped tokens until the command is repeated.
                        path.unlink()


def _as_flat_json(identity: Mapping[str, Any]) -> dict[str, Any]:
    """A round trip through JSON makes an identity comparable with a stored one: tuples become lists, for example."""
    return dict(flatten(json.loads(json.dumps(identity))))

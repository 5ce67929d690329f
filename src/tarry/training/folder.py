"""A run's folder: whose it is, its checkpoint, its metrics and its result."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from tarry.checkpoint import format
from tarry.checkpoint.format import RUN
from tarry.checkpoint.tensors import SCRATCH, open_tensors, write_tensors
from tarry.data.locating import RUN_MARK
from tarry.errors import TarryError
from tarry.files import PARTIAL, make_folder, read_json, replacing, write_json
from tarry.settings import flatten
from tarry.training.checkpoint import Checkpoint
from tarry.training.process_group import SINGLE_PROCESS, ProcessGroup
from tarry.training.tensorboard import TensorBoardLogger

logger = logging.getLogger(__name__)

TOKENS = "tokens.bin"
SAMPLE = "sample.jsonl"  # text that a model wrote for its own retrofit
METRICS = "metrics.jsonl"
BOARD = "tensorboard"


class RunFolder:
    """In a team, every process reads the folder, and the leader writes it."""

    def __init__(self, path: Path, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.path, self.group = path, group
        self.tokens = path / TOKENS
        self.checkpoint = Checkpoint(path / format.CHECKPOINT, path / METRICS, group)
        self.record: dict[str, Any] = read_json(path / RUN) if (path / RUN).exists() else {}
        self._claim: ExitStack | None = None
        self._board: TensorBoardLogger | None = None

    @staticmethod
    def text_of(path: Path) -> Any:
        """What identifies the text of the run that is in this folder, if one is."""
        identity = RunFolder(path.expanduser()).record.get("identity")
        return identity.get("text") if isinstance(identity, dict) else None

    @staticmethod
    @contextmanager
    def claim(path: Path, identity: Mapping[str, Any], group: ProcessGroup = SINGLE_PROCESS) -> Iterator[RunFolder]:
        """Lock a folder that is new, or that holds the run with this identity."""
        path = path.expanduser()
        with ExitStack() as stack:
            group.on_rank_zero(lambda: stack.enter_context(RunFolder._locked(path, identity)))
            if not all(group.gather((path / RUN_MARK).exists())):
                raise TarryError(f"not every process sees {path}; choose a folder that all the machines share")
            folder = RunFolder(path, group)
            folder.record["identity"], folder._claim = identity, stack
            yield folder

    @staticmethod
    @contextmanager
    def _locked(path: Path, identity: Mapping[str, Any]) -> Iterator[None]:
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
            RunFolder(path)._check_owner(identity)
            if not (path / RUN).exists():  # of a run that was killed before it said which it was
                (path / SAMPLE).unlink(missing_ok=True)
            yield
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
        if self.group.is_rank_zero:
            write_json(self.path / RUN, self.record)

    def scratch(self, name: str) -> Path:
        """A file that is removed when the run finishes."""
        return self.path / (SCRATCH + name)

    def inner(self, name: str) -> RunFolder:
        """For the checkpoints of a loop within the stage of this name. It goes when that stage is done."""
        make_folder(path := self.scratch(name))
        return RunFolder(path, self.group)

    def stage(self, name: str, compute: Callable[[], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The result of a long computation, which a resumed run reads instead of repeating."""
        path = self.scratch(f"{name}.safetensors")

        def stored() -> dict[str, Tensor] | None:
            with suppress(TarryError), open_tensors(path) as file:  # missing or damaged
                return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            return None

        def store(computed: Mapping[str, Tensor]) -> dict[str, Tensor]:
            tensors = {key: tensor.cpu() for key, tensor in computed.items()}
            with replacing(path) as unfinished:
                write_tensors(unfinished, tensors)
            shutil.rmtree(self.scratch(name), ignore_errors=True)
            return tensors

        # Every process computes, since that may hold a loop that they share, and all go on with the leader's result.
        found = self.group.on_rank_zero(stored)
        return self.group.on_rank_zero(partial(store, compute())) if found is None else found

    def log(self, **metrics: Any) -> None:
        if not self.group.is_rank_zero:
            return
        if self._board is not None:
            self._board.add(metrics)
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

    def mirror_metrics(self) -> None:
        """For TensorBoard: those so far, and those to come."""
        if self.group.is_rank_zero and self._claim is not None:
            self._board = self._claim.enter_context(closing(TensorBoardLogger(self.path / BOARD)))
            for line in self.metrics():
                self._board.add(line)

    def is_finished(self) -> bool:
        return "result" in self.record and (self.path / format.WEIGHTS).exists()

    def result(self) -> dict[str, Any] | None:
        """What the run reported, if it has finished and its model is still whole."""
        return self.group.on_rank_zero(self._result)

    def _result(self) -> dict[str, Any] | None:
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

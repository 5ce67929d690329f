"""The rule for every command or function that writes a folder or a file.

1. It takes the output's lock before any slow work.
2. It never replaces one of its inputs, or another command's result.
3. It can be repeated after a kill at any point, and after it has finished.

An input is a lazy iterable of files, such as `data_files(paths)`. Files are compared by inode, so the spelling of a
path and any links make no difference.
"""

import mmap
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from tarry.errors import TarryError
from tarry.files import PARTIAL, make_folder, read_json, sync, writing

LOCK = ".tarry-lock"  # A run's folder keeps this file, which tells it from a folder of data.
RUN = "run.json"
STALE = ".stale"  # An empty file with this suffix says that its namesake is to be deleted.
SAFETENSORS_TEMPORARY = ".tmp??????"  # safetensors leaves such a file behind if it is killed while writing.

_held: ContextVar[frozenset[tuple[int, str, Path]]] = ContextVar("tarry_locks", default=frozenset())


@contextmanager
def claim_folder(path: str | Path, *inputs: Iterable[Path], is_run: bool = False) -> Iterator[Path]:
    """Locks a folder. Only a run may enter one that holds a run, and it must then check that the run is its own."""
    folder = Path(path).expanduser()
    with _locked(folder, folder / LOCK, "run" if is_run else "save", is_kept=(folder / RUN).exists):
        _refuse_inputs(folder, [entry for entry in folder.iterdir() if entry.name != LOCK], inputs)
        if not is_run and (folder / RUN).exists() and "identity" in read_json(folder / RUN):
            raise TarryError(f"{folder} holds a run, whose result this would replace; choose another folder")
        yield folder


@contextmanager
def claim_file(path: str | Path, *inputs: Iterable[Path], signature: bytes = b"") -> Iterator[Path]:
    """Locks a file, and yields its path with links resolved.

    Every output of the caller contains `signature`, so a file without it is someone else's.
    """
    given = Path(path).expanduser()
    if given.exists() and not given.is_file():
        raise TarryError(f"{given} is not a regular file; give a file's name")
    file = Path(os.path.realpath(given))
    with _locked(given, file.with_name(f".{file.name}.lock"), "file"):
        is_new = not file.exists()
        try:
            if is_new:  # A folder or a pattern of inputs lists the file only if it exists.
                with writing(given):
                    file.touch()
            _refuse_inputs(given, [file], inputs)
        finally:
            if is_new:
                file.unlink(missing_ok=True)
        if not is_new and file.stat().st_size and not _contains(file, signature):
            raise TarryError(f"{given} holds something that this command did not write; choose another name")
        yield file


def refuse_other_files(folder: Path, is_own: Callable[[str], bool]) -> None:
    """`is_own` is asked about the name of each entry."""
    if folder.is_dir() and not all(entry.name == LOCK or is_own(entry.name) for entry in folder.iterdir()):
        raise TarryError(f"{folder} holds other files; choose a new or empty folder")


def _refuse_inputs(output: Path, written: Collection[Path], inputs: Iterable[Iterable[Path]]) -> None:
    if inodes := set(map(_inode, written)) - {None}:
        for file in chain(*inputs):
            if _inode(file) in inodes:
                raise TarryError(f"{output} overlaps this command's input, at {file}; write somewhere else")


def _inode(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _contains(path: Path, text: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text) >= 0


@contextmanager
def _locked(output: Path, path: Path, kind: str, is_kept: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """The holder may take the lock again for the same kind of output, as a command does through its function."""
    if (key := (os.getpid(), kind, Path(os.path.realpath(path)))) in _held.get():
        yield
        return
    new_folders = [folder for folder in path.parents if not folder.exists()]
    make_folder(path.parent)
    lock, keeps_file = FileLock(path, blocking=False), path.exists()
    try:
        lock.acquire()
    except Timeout:
        raise TarryError(f"another process is writing {output}; wait for it, or write somewhere else") from None
    except OSError as error:
        raise TarryError(f"cannot write {output}: {error.strerror}; choose another place") from error
    _held.set(_held.get() | {key})
    try:
        yield
        keeps_file = False  # After a failure, a lock file that a killed run left still marks that run's leftovers.
    finally:
        _held.set(_held.get() - {key})
        if not (keeps_file := keeps_file or is_kept()):
            with suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()
        lock.release()
        if keeps_file and os.name == "nt":  # There, releasing the lock removes its file.
            path.touch()
        for folder in new_folders:
            with suppress(OSError):  # Only empty folders are removed.
                folder.rmdir()


class FileSet(NamedTuple):
    """Files that are replaced together, so that a kill leaves all of the old ones or all of the new.

    The new files are written under partial names, the config last. Deleting the old config commits them, and the new
    config is moved last, so no reader finds a config beside a mixture. The claim's holder calls `recover` first.
    """

    config: str  # a JSON object
    weights: str
    others: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.weights, *self.others, self.config

    def replace(self, folder: Path, writers: Mapping[str, Callable[[Path], object]]) -> None:
        """A writer gets the path to write its file to. Those of the `others` that have no writer are deleted."""
        try:
            for name in self.names:
                with writing(folder / name):
                    if name in writers:
                        make_folder((folder / name).parent)
                        writers[name](folder / (name + PARTIAL))
                        sync(folder / (name + PARTIAL))
                    elif name in self.others and (folder / name).exists():
                        (folder / (name + STALE)).touch()
            with writing(folder):
                (folder / self.config).unlink(missing_ok=True)
        finally:
            self.recover(folder)

    def is_half_replaced(self, folder: Path) -> bool:
        """Tarry 0.1 left the old config in place, and committed by moving the weights."""
        if (folder / self.config).exists() and (folder / (self.weights + PARTIAL)).exists():
            return False
        with suppress(TarryError):  # The new config is missing, or was cut short.
            return bool(read_json(folder / (self.config + PARTIAL)))
        return False

    def recover(self, folder: Path) -> None:
        """Completes a replacement that was committed, and removes the traces of one that was not."""
        with writing(folder):
            if self.is_half_replaced(folder):
                for name in self.names:
                    if (folder / (name + STALE)).exists():
                        (folder / name).unlink(missing_ok=True)
                        (folder / (name + STALE)).unlink()
                    if (folder / (name + PARTIAL)).exists():
                        (folder / (name + PARTIAL)).replace(folder / name)
                return
            traces = [folder / (name + suffix) for name in reversed(self.names) for suffix in (PARTIAL, STALE)]
            inner_folders = sorted({(folder / name).parent for name in self.others} - {folder}, reverse=True)
            if (folder / (self.weights + PARTIAL)).exists():
                traces[:0] = (path for each in (folder, *inner_folders) for path in each.glob(SAFETENSORS_TEMPORARY))
            # The config goes before the weights, or it would seem to be committed.
            for path in filter(os.path.lexists, traces):
                path.unlink()
            for inner in inner_folders:
                with suppress(OSError):  # Only an empty folder is removed.
                    inner.rmdir()

    def recover_for_reading(self, folder: Path) -> None:
        """A reader takes the lock, and writes, only if a replacement was cut off after it was committed."""
        if self.is_half_replaced(folder):
            try:
                with _locked(folder, folder / LOCK, "save", is_kept=(folder / RUN).exists):
                    self.recover(folder)
            except TarryError as error:
                cause = str(error).partition("; ")[0]
                raise TarryError(f"a save is unfinished, and {cause}; try again, or load a copy of it") from error

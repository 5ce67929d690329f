"""Listing the files in a folder or a pattern. A run's files are never data."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tarry.errors import TarryError
from tarry.outputs import LOCK


def data_files(paths: str | Path | Sequence[str | Path]) -> Iterator[Path]:
    """The files that these files, folders and patterns name. Reading them reports what is wrong."""
    for path in (Path(each).expanduser() for each in ([paths] if isinstance(paths, str | Path) else paths)):
        with suppress(TarryError, OSError):
            if path.is_dir():
                yield from files_in_folder(path)
            else:
                yield from files_matching(path) if is_pattern(path) else [path]


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.escape(str(path)) != str(path)


def files_matching(pattern: Path) -> list[Path]:
    """Returns the matches in name order. `**` matches subfolders, and a matching folder gives all of its files."""
    root = next(parent for parent in pattern.parents if parent.is_dir())  # brackets in its name are no pattern
    # Path.glob would match hidden files too.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    found: list[Path] = []
    for match in sorted(root / name for name in names):
        found += files_in_folder(match) if match.is_dir() else [match]
    if not (files := [file for file in dict.fromkeys(found) if not _is_in_run_folder(file)]):
        raise TarryError(f"no file matches {pattern}; check the pattern")
    return files


def files_in_folder(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth in name order, without hidden files and run folders."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path / LOCK).exists():
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link to a parent would recurse forever
            yield from files_in_folder(path)


def saved_dataset_files(folder: Path) -> list[Path]:
    """The shards of a folder that `datasets` wrote with `save_to_disk`. For any other path, there are none."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(path.parent.name for path in folder.glob("*/state.json"))
        raise TarryError(f"{folder} holds the splits {', '.join(splits)}; give the folder of one of them")
    return sorted(folder.glob("data-*.arrow")) if (folder / "state.json").is_file() else []


def _is_in_run_folder(path: Path) -> bool:
    return any((folder / LOCK).exists() for folder in path.parents)

"""Listing the files in a folder or a pattern."""

import glob
from collections.abc import Iterator
from pathlib import Path

from tarry.errors import TarryError

RUN_MARK = ".tarry-lock"  # Every run folder has this file. A run's files are never training text.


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
        if path.name.startswith(".") or (path / RUN_MARK).exists():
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
    return any((folder / RUN_MARK).exists() for folder in path.parents)

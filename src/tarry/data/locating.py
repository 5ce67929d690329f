"""From a folder or a pattern to the files in it."""

import glob
from collections.abc import Iterator
from pathlib import Path

from tarry.errors import TarryError

RUN_MARK = ".tarry-lock"  # in every run folder; its files are never training text


def is_pattern(path: Path) -> bool:
    return not path.exists() and glob.escape(str(path)) != str(path)


def matching(pattern: Path) -> list[Path]:
    """In name order. `**` reaches into folders, and a folder that matches is read whole."""
    root = next(own for own in pattern.parents if own.is_dir())  # its name may have brackets of its own
    # Path.glob would take hidden files too.
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = sorted(root / name for name in names)
    found = [own for match in matches for own in (walk(match) if match.is_dir() else [match])]
    if not (files := [own for own in dict.fromkeys(found) if not _is_in_a_run(own)]):
        raise TarryError(f"no file matches {pattern}; check the pattern")
    return files


def walk(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path / RUN_MARK).exists():
            continue
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link back up would never end
            yield from walk(path)


def _is_in_a_run(path: Path) -> bool:
    return any((folder / RUN_MARK).exists() for folder in path.parents)

"""Compiles the kernels once, into a cache that is keyed by their source."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba.core.caching import FunctionCache

logger = logging.getLogger(__name__)

COMPILING = "compiling the kernels for this processor, which takes up to a minute"


def cache_folder(pattern: str) -> Path:
    """The name is a hash of all kernel files, because Numba checks a function's own file but not its callees'."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob(pattern)))
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    root = Path(numba.config.CACHE_DIR) if numba.config.CACHE_DIR else user_cache / "tarry" / "kernels"
    return root / hashlib.sha256(sources).hexdigest()[:16]


CACHE_FOLDER = cache_folder("*.py")


def kernel(*, reorder: bool = False, inline: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """A function that other kernels call. `reorder` lets the compiler regroup sums, so that it can vectorise them."""
    return numba.njit(
        fastmath={"contract", "reassoc", "nsz"} if reorder else {"contract"},
        error_model="numpy",
        inline="always" if inline else "never",
        no_cpython_wrapper=not inline,
        no_cfunc_wrapper=True,
    )


class _TolerantCache(FunctionCache):  # type: ignore[misc]
    """A damaged file or a full disk costs a compilation, and no more."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            if (compiled := super().load_overload(*arguments)) is not None:
                return compiled
        except Exception:  # Unpickling may raise anything.
            with suppress(OSError):
                self.flush()
        logger.warning("%s; later runs will load them from %s", COMPILING, CACHE_FOLDER)
        return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(*arguments)


def entry_point(function: Callable[..., Any]) -> Any:
    """The parallel function that Python calls. It is cached with all the kernels that it reaches."""
    compiled = numba.njit(parallel=True, nogil=True, no_cfunc_wrapper=True)(function)
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(CACHE_FOLDER)
    try:
        compiled._cache = _TolerantCache(function)
    except RuntimeError:
        logger.warning("%s; to keep them, set NUMBA_CACHE_DIR to a folder that can be written", COMPILING)
    finally:
        numba.config.CACHE_DIR = users_folder
    return compiled

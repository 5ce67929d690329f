"""The contract that every method must keep. `tarry.testing.check("my-method")` runs all of it."""

from typing import Any

from tarry.testing.contract import CHECKS
from tarry.testing.subject import Subject

__all__ = ["CHECKS", "Subject", "check"]


def check(method: str, **settings: Any) -> None:
    """Raises AssertionError, naming the clause, if the method breaks the contract."""
    for name, clause in CHECKS.items():
        try:
            clause(Subject(method, **settings))
        except AssertionError as error:
            raise AssertionError(f"{method} fails {name}: {error}") from error

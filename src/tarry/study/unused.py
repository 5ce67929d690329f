"""Settings without an effect, where several candidates share them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tarry.errors import TarryError
from tarry.settings import Unused, given_in_vain, no_effect
from tarry.study.plan import Candidate
from tarry.training.setup import settings_sections


def refuse_unused_by_all(
    candidates: Sequence[Candidate], unused: Sequence[Unused], has_begun: Callable[[Candidate], bool]
) -> None:
    """Refuses a setting that has no effect on any candidate that takes it, unless one of those has a stored run."""
    takers: dict[str, list[tuple[Candidate, str, Unused]]] = defaultdict(list)
    for candidate, its_unused in zip(candidates, unused, strict=True):
        for name, key in candidate.given_as.items():
            takers[key].append((candidate, name, its_unused))
    for group in takers.values():
        if all(name in its_unused and not has_begun(candidate) for candidate, name, its_unused in group):
            for candidate, name, its_unused in group:
                if name in given_in_vain(candidate.settings, settings_sections(candidate.method), its_unused):
                    raise TarryError(f"{candidate.name}: {no_effect(name, its_unused[name])}")


def without_repeats(candidates: Sequence[Candidate], unused: Sequence[Unused]) -> list[Candidate]:
    """Of the points of a sweep that differ only in what has no effect on a candidate, this keeps the first."""
    by_label: dict[str, Candidate] = {}
    for candidate, its_unused in zip(candidates, unused, strict=True):
        idle = {key for name, key in candidate.given_as.items() if name in its_unused}
        point = {key: value for key, value in candidate.sweep_point.items() if f"sweep.{key}" not in idle}
        candidate = replace(candidate, sweep_point=point)
        by_label.setdefault(candidate.label, candidate)
    return list(by_label.values())

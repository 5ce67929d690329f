"""From a comparison's settings to its entrants: one for each method and each point of the sweep."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.settings import Settings, distribute, flatten
from tarry.training.settings import DataSettings, TrainSettings
from tarry.training.setup import from_scratch_config, sections_of

METHODS = ("dense", "mod", "sdt", "stt", "cotformer", "satformer", "eve")
DEFAULTS = {"model.context": 128, "train.steps": 150, "train.validation_tokens": 8192, "train.parallel": "none"}
VALIDATIONS = 5  # in a run, for its learning curve
MOST_ENTRANTS = 200

Match = Literal["shape", "parameters", "training-flops", "inference-flops"]


class CompareSettings(Settings):
    methods: tuple[str, ...] = ()
    """Methods, or names of entrants. The first is what the others are matched to and compared with."""
    seeds: PositiveInt = 3
    """Runs of each entrant."""
    match: Match = "shape"
    """What is made equal, by changing the width."""
    learning_rates: tuple[PositiveFloat, ...] = ()
    """Each entrant tries these with its first seed, and keeps that with the lowest validation loss."""
    test_tokens: PositiveInt = 65_536
    """How much of the test text is scored."""

    @field_validator("methods", "learning_rates", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [own.strip() for own in str(value).split(",")] if isinstance(value, str | float) else value


@dataclass(frozen=True)
class Entrant:
    name: str  # before the sweep
    method: str
    settings: Mapping[str, Any]  # by full name
    point: Mapping[str, Any]  # the swept settings that it has

    @property
    def label(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.point.items())])

    @cached_property
    def _given(self) -> dict[str, dict[str, Any]]:
        return distribute(self.settings, sections_of(self.method))

    @cached_property
    def run(self) -> TrainSettings:
        return TrainSettings.parse(self._given["train"])

    @cached_property
    def text(self) -> DataSettings:
        return DataSettings.parse(self._given["data"])

    @cached_property
    def config(self) -> ModelConfig:
        given = {section: own for section, own in self._given.items() if section not in ("train", "data")}
        return from_scratch_config(self.method, given, self.run, self.text)

    @property
    def length(self) -> int:
        return self.run.row_length(self.config.shape.context, self.config.shape.context)

    def check(self) -> None:
        try:
            self.length  # noqa: B018 - which parses every section
        except TarryError as error:
            raise TarryError(f"{self.label}: {error}") from error

    def changed(self, settings: Mapping[str, Any]) -> Entrant:
        return replace(self, settings={**self.settings, **settings})

    def identity(self) -> list[Any]:
        """All that decides what a run learns, but its text."""
        return [self.run.identity("size"), self.text.model_dump(), self.config.values()]


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def reference_of(entrant: Entrant, entrants: list[Entrant]) -> Entrant:
    """The first method's entrant at the same point of the sweep."""
    return next(own for own in entrants if all(entrant.point.get(key, x) == x for key, x in own.point.items()))


def read_plan(settings: Mapping[str, Any]) -> tuple[CompareSettings, list[Entrant]]:
    """A shared or swept setting applies to the entrants that have it. Every mistake is refused here."""
    own, shared, sweep, named = _sort(settings)
    plan = CompareSettings.parse(distribute(own, {"compare": CompareSettings})["compare"])
    names = list(dict.fromkeys([*plan.methods, *named])) or list(METHODS)
    methods = {name: str(named.get(name, {}).pop("method", name)) for name in names}
    sections = {section: kind for method in methods.values() for section, kind in sections_of(method).items()}
    for key in (*shared, *sweep):
        if not _has(sections, key):
            distribute({key: None}, sections | {"compare": CompareSettings})  # refuses it, naming the nearest

    entrants: list[Entrant] = []
    for name, method in methods.items():
        sections, particular = sections_of(method), _in_full(named.get(name, {}), method)
        common = DEFAULTS | _in_full({key: x for key, x in shared.items() if _has(sections, key)}, method)
        swept = [key for key in sweep if _has(sections, key) and not _in_full({key: 0}, method).keys() & particular]
        for values in product(*(sweep[key] for key in swept)):
            point = dict(zip(swept, values, strict=True))
            entrants.append(_checked(Entrant(name, method, common | _in_full(point, method) | particular, point), plan))
            if len(entrants) > MOST_ENTRANTS:
                raise TarryError(f"this makes over {MOST_ENTRANTS} entrants; sweep fewer values")
    return plan, entrants


def _sort(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, list[Any]], dict[str, Any]]:
    own, shared, sweep, named = {}, {}, {}, dict[str, dict[str, Any]]()
    for key, value in flatten(settings):
        section, _, rest = key.partition(".")
        if section == "sweep":
            if not isinstance(value, list | tuple) or not value or len(set(map(str, value))) < len(value):
                raise TarryError(f"the sweep of {rest or 'a setting'} cannot be {value!r}; list some different values")
            sweep[rest] = list(value)
        elif section == "entrants":
            name, _, setting = rest.partition(".")
            if not setting or not name.isprintable():
                raise TarryError(f"{key!r} is no entrant's setting; write entrants.NAME.KEY, with no dot in the name")
            named.setdefault(name, {})[setting] = value
        elif _has({"compare": CompareSettings}, key):
            own[key] = value
        else:
            shared[key] = value
    return own, shared, sweep, named


def _has(sections: Mapping[str, type[Settings]], key: str) -> bool:
    return any(key in (name, f"{section}.{name}") for section, kind in sections.items() for name in kind.model_fields)


def _in_full(settings: Mapping[str, Any], method: str) -> dict[str, Any]:
    return dict(flatten(distribute(settings, sections_of(method))))


def _checked(entrant: Entrant, plan: CompareSettings) -> Entrant:
    if "train.method" in entrant.settings:
        raise TarryError("a comparison takes methods, not method; list them there")
    if "train.start_from" in entrant.settings:
        raise TarryError("a comparison trains from scratch; leave start_from out")
    if plan.learning_rates and "train.learning_rate" in entrant.settings:
        raise TarryError("learning_rates searches for the learning_rate; give one of the two")
    entrant.check()
    return replace(entrant, settings={"train.validate_every": entrant.run.steps // VALIDATIONS, **entrant.settings})

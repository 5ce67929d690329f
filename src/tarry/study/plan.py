"""Expands a comparison's settings into candidates: one for each method and each point of the sweep.

Setting names and JSON keys call a candidate an `entrant`.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, field_validator

from tarry.errors import TarryError
from tarry.model.config import ModelConfig
from tarry.settings import Settings, flatten, split_into_sections
from tarry.training.settings import DataSettings, TrainSettings
from tarry.training.setup import from_scratch_config, settings_sections

DEFAULT_METHODS = ("dense", "mod", "sdt", "stt", "cotformer", "satformer", "eve")
DEFAULTS = {"model.context": 128, "train.steps": 150, "train.validation_tokens": 8192, "train.parallel": "none"}
VALIDATIONS_PER_RUN = 5
MAX_CANDIDATES = 200

Match = Literal["shape", "parameters", "training-flops", "inference-flops"]


class CompareSettings(Settings):
    methods: tuple[str, ...] = ()
    """The methods or named candidates to compare. The first is the baseline, to which the others are matched."""
    seeds: PositiveInt = 3
    """The number of seeds with which each candidate is trained."""
    match: Match = "shape"
    """The quantity that is made equal to the baseline's, by changing each candidate's width."""
    learning_rates: tuple[PositiveFloat, ...] = ()
    """Each candidate tries these with its first seed, and keeps the one with the lowest validation loss."""
    test_tokens: PositiveInt = 65_536
    """The number of tokens of the test text that are scored."""

    @field_validator("methods", "learning_rates", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        return [item.strip() for item in str(value).split(",")] if isinstance(value, str | float) else value


@dataclass(frozen=True)
class Candidate:
    """A method together with the settings under which it is trained."""

    name: str  # shared by all points of the sweep
    method: str
    settings: Mapping[str, Any]  # keyed by `section.name`
    sweep_point: Mapping[str, Any]  # the values of the swept settings that apply to this method

    @property
    def label(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.sweep_point.items())])

    @cached_property
    def _by_section(self) -> dict[str, dict[str, Any]]:
        return split_into_sections(self.settings, settings_sections(self.method))

    @cached_property
    def train_settings(self) -> TrainSettings:
        return TrainSettings.parse(self._by_section["train"])

    @cached_property
    def data_settings(self) -> DataSettings:
        return DataSettings.parse(self._by_section["data"])

    @cached_property
    def config(self) -> ModelConfig:
        model_sections = {name: values for name, values in self._by_section.items() if name not in ("train", "data")}
        return from_scratch_config(self.method, model_sections, self.train_settings, self.data_settings)

    @property
    def sequence_length(self) -> int:
        return self.train_settings.row_length(self.config.shape.context, self.config.shape.context)

    def validate(self) -> None:
        try:
            self.sequence_length  # noqa: B018 - reading it parses every section
        except TarryError as error:
            raise TarryError(f"{self.label}: {error}") from error

    def with_settings(self, settings: Mapping[str, Any]) -> Candidate:
        return replace(self, settings={**self.settings, **settings})

    def identity(self) -> list[Any]:
        """Returns everything that determines what a run learns, apart from its training text."""
        return [self.train_settings.identity("size"), self.data_settings.model_dump(), self.config.values()]


def digest(*values: Any) -> str:
    """Returns a short hash of JSON values. Folder names contain it, so it must stay the same between releases."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def baseline_of(candidate: Candidate, candidates: list[Candidate]) -> Candidate:
    """Returns the first method's candidate at the same point of the sweep."""

    def is_at_same_point(other: Candidate) -> bool:
        return all(candidate.sweep_point.get(key, value) == value for key, value in other.sweep_point.items())

    return next(filter(is_at_same_point, candidates))


def read_plan(settings: Mapping[str, Any]) -> tuple[CompareSettings, list[Candidate]]:
    """Returns the comparison's settings and its candidates, all validated before anything is trained.

    A shared or swept setting applies only to the candidates whose method has it.
    """
    groups = _group_settings(settings)
    plan = CompareSettings.parse(split_into_sections(groups.compare, {"compare": CompareSettings})["compare"])
    names = list(dict.fromkeys([*plan.methods, *groups.named])) or list(DEFAULT_METHODS)
    methods = {name: str(groups.named.get(name, {}).pop("method", name)) for name in names}

    all_sections: dict[str, type[Settings]] = {}
    for method in methods.values():
        all_sections |= settings_sections(method)
    for key in (*groups.shared, *groups.sweep):
        if not _has_setting(all_sections, key):
            split_into_sections(
                {key: None}, all_sections | {"compare": CompareSettings}
            )  # raises, and names the nearest

    candidates: list[Candidate] = []
    for name, method in methods.items():
        sections = settings_sections(method)
        overrides = _with_full_names(groups.named.get(name, {}), method)
        shared = {key: value for key, value in groups.shared.items() if _has_setting(sections, key)}
        base = DEFAULTS | _with_full_names(shared, method)
        # A setting that a named candidate fixes is not swept for that candidate.
        swept_keys = [
            key
            for key in groups.sweep
            if _has_setting(sections, key) and overrides.keys().isdisjoint(_with_full_names({key: 0}, method))
        ]
        for values in product(*(groups.sweep[key] for key in swept_keys)):
            point = dict(zip(swept_keys, values, strict=True))
            candidate = Candidate(name, method, base | _with_full_names(point, method) | overrides, point)
            _check_comparable(candidate, plan)
            validate_every = {"train.validate_every": candidate.train_settings.steps // VALIDATIONS_PER_RUN}
            candidates.append(replace(candidate, settings={**validate_every, **candidate.settings}))
            if len(candidates) > MAX_CANDIDATES:
                raise TarryError(f"the comparison would have over {MAX_CANDIDATES} candidates; sweep fewer values")
    return plan, candidates


@dataclass
class _SettingGroups:
    compare: dict[str, Any] = field(default_factory=dict)  # the fields of CompareSettings
    shared: dict[str, Any] = field(default_factory=dict)  # for every candidate
    sweep: dict[str, list[Any]] = field(default_factory=dict)  # from `sweep.KEY`
    named: dict[str, dict[str, Any]] = field(default_factory=dict)  # from `entrants.NAME.KEY`


def _group_settings(settings: Mapping[str, Any]) -> _SettingGroups:
    groups = _SettingGroups()
    for key, value in flatten(settings):
        section, _, rest = key.partition(".")
        if section == "sweep":
            if not isinstance(value, list | tuple) or not value or len(set(map(str, value))) < len(value):
                raise TarryError(f"the sweep of {rest or 'a setting'} cannot be {value!r}; list some different values")
            groups.sweep[rest] = list(value)
        elif section == "entrants":
            name, _, setting = rest.partition(".")
            if not setting or not name.isprintable():
                raise TarryError(f"{key!r} is not a candidate's setting; write entrants.NAME.KEY, with no dot in NAME")
            groups.named.setdefault(name, {})[setting] = value
        elif _has_setting({"compare": CompareSettings}, key):
            groups.compare[key] = value
        else:
            groups.shared[key] = value
    return groups


def _has_setting(sections: Mapping[str, type[Settings]], key: str) -> bool:
    return any(key in (name, f"{section}.{name}") for section, kind in sections.items() for name in kind.model_fields)


def _with_full_names(settings: Mapping[str, Any], method: str) -> dict[str, Any]:
    return dict(flatten(split_into_sections(settings, settings_sections(method))))


def _check_comparable(candidate: Candidate, plan: CompareSettings) -> None:
    if "train.method" in candidate.settings:
        raise TarryError("a comparison takes methods, not method; list the method under methods")
    if "train.start_from" in candidate.settings:
        raise TarryError("a comparison trains from scratch; leave start_from out")
    if plan.learning_rates and "train.learning_rate" in candidate.settings:
        raise TarryError("learning_rates chooses the learning_rate; give only one of the two")
    candidate.validate()

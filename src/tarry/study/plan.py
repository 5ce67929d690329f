"""Expands a comparison's settings into candidates: one for each method and each point of the sweep.

Setting names and JSON keys call a candidate an `entrant`.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from tarry import limits
from tarry.checkpoint.model import AnyConfig
from tarry.errors import TarryError
from tarry.migrate.records import without_added
from tarry.model.plain.network import LossKind
from tarry.settings import Settings, flatten, no_effect, split_into_sections
from tarry.spec.base import ModelSpec
from tarry.spec.lookup import find_spec
from tarry.training.settings import DataSettings, TrainSettings
from tarry.training.setup import from_scratch_config, parse_settings, sequence_length, settings_sections, with_defaults

DEFAULT_METHODS = ("dense", "mod", "sdt", "stt", "cotformer", "satformer", "eve")
DEFAULTS = {"model.context": 128, "train.steps": 150, "train.validation_tokens": 8192, "train.parallel": "none"}
VALIDATIONS_PER_RUN = 5
MAX_CANDIDATES = 200
LOSS_KINDS = {"causal": "a causal loss", "bound": "only a bound on its loss", "masked": "a masked loss"}

Match = Literal["shape", "parameters", "training-flops", "inference-flops"]


class CompareSettings(Settings):
    methods: tuple[str, ...] = ()
    """The methods or named candidates to compare. The first is the baseline, to which the others are matched."""
    seeds: PositiveInt = Field(default=3, le=limits.REPEATS)
    """The number of seeds with which each candidate is trained."""
    match: Match = "shape"
    """The quantity that is made equal to the baseline's, by changing each candidate's width."""
    learning_rates: tuple[PositiveFloat, ...] = ()
    """Each candidate tries these with its first seed, and keeps the one with the lowest validation loss."""
    test_tokens: PositiveInt = Field(default=65_536, le=limits.TOKENS)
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
    on_task: bool = False
    given_as: Mapping[str, str] = field(default_factory=dict)  # for each setting of the user's, the key that gave it

    @property
    def label(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.sweep_point.items())])

    @cached_property
    def _parsed(self) -> tuple[dict[str, dict[str, Any]], TrainSettings, DataSettings]:
        return parse_settings(self.method, self.settings, fine_tuning=False, on_task=self.on_task)

    @property
    def train_settings(self) -> TrainSettings:
        return self._parsed[1]

    @property
    def data_settings(self) -> DataSettings:
        return self._parsed[2]

    @cached_property
    def config(self) -> AnyConfig:
        return from_scratch_config(self.method, *self._parsed)

    @property
    def sequence_length(self) -> int:
        return sequence_length(self.config, self.train_settings)

    @property
    def spec(self) -> ModelSpec[Any, Any]:
        return find_spec(self.method)

    @property
    def loss_kind(self) -> LossKind:
        return self.spec.loss_kind

    def validate(self) -> None:
        try:
            self.sequence_length  # noqa: B018 - reading it parses every section
        except TarryError as error:
            raise TarryError(f"{self.label}: {error}") from error

    def with_settings(self, settings: Mapping[str, Any]) -> Candidate:
        return replace(self, settings={**self.settings, **settings})

    def identity(self) -> list[Any]:
        """Returns everything that determines what a run learns, apart from its training text."""
        run = without_added({"train": self.train_settings.identity("size"), "data": self.data_settings.model_dump()})
        return [*run.values(), without_added(self.config.values())]


def digest(*values: Any) -> str:
    """Returns a short hash of JSON values. Folder names contain it, so it must stay the same between releases."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def baseline_of(candidate: Candidate, candidates: list[Candidate]) -> Candidate:
    """Returns the first method's candidate at the same point of the sweep."""

    def is_at_same_point(other: Candidate) -> bool:
        return all(candidate.sweep_point.get(key, value) == value for key, value in other.sweep_point.items())

    return next(filter(is_at_same_point, candidates))


def read_plan(
    settings: Mapping[str, Any], on_task: bool = False, stored_defaults: Mapping[str, Mapping[str, Any]] = {}
) -> tuple[CompareSettings, list[Candidate]]:
    """Returns the comparison's settings and its candidates, all validated before anything is trained.

    A shared or swept setting applies only to the candidates whose method has it. `stored_defaults` are those, by
    section, that the comparison began with.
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
            # This raises, and names the nearest setting.
            split_into_sections({key: None}, all_sections | {"compare": CompareSettings})

    candidates: list[Candidate] = []
    defaults = DEFAULTS | _shared_conditions(list(methods.values()), on_task)
    for name, method in methods.items():
        sections = settings_sections(method)
        overrides = _with_full_names(groups.named.get(name, {}), method)
        shared = {key: value for key, value in groups.shared.items() if _has_setting(sections, key)}
        stored = dict(flatten({section: stored_defaults.get(section, {}) for section in sections}))
        base = defaults | stored | _with_full_names(shared, method)
        # A setting that a named candidate fixes is not swept for that candidate.
        swept_keys = [
            key
            for key in groups.sweep
            if _has_setting(sections, key) and overrides.keys().isdisjoint(_with_full_names({key: 0}, method))
        ]
        given_as = keys_by_full_name(shared, method) | keys_by_full_name(swept_keys, method, "sweep.")
        given_as |= keys_by_full_name(overrides, method, f"entrants.{name}.")
        for values in product(*(groups.sweep[key] for key in swept_keys)):
            point = dict(zip(swept_keys, values, strict=True))
            its_settings = base | _with_full_names(point, method) | overrides
            candidate = Candidate(name, method, its_settings, point, on_task, given_as)
            _check_comparable(candidate, plan)
            interval = max(1, candidate.train_settings.steps // VALIDATIONS_PER_RUN)
            validate_every = {"train.validate_every": interval}
            candidates.append(replace(candidate, settings={**validate_every, **candidate.settings}))
            if len(candidates) > MAX_CANDIDATES:
                raise TarryError(f"the comparison would have over {MAX_CANDIDATES} candidates; sweep fewer values")
    if odd := next((x for x in candidates if x.loss_kind != candidates[0].loss_kind), None):
        first, second = (f"{x.label} has {LOSS_KINDS[x.loss_kind]}" for x in (candidates[0], odd))
        raise TarryError(f"{first} and {second}, which cannot be ranked together; compare them separately")
    if plan.match != "shape" and len(names) == 1:
        raise TarryError(no_effect("match", "on a single method, which is its own baseline"))
    return plan, candidates


def keys_by_full_name(keys: Iterable[str], method: str, prefix: str = "") -> dict[str, str]:
    return {name: prefix + key for key in keys for name in _with_full_names({key: 0}, method)}


def _shared_conditions(methods: list[str], on_task: bool) -> dict[str, Any]:
    """Plain modules have defaults of their own, but every candidate must see the first method's tokens and batches."""
    if not any(find_spec(method).reads_trees for method in methods):
        return {}
    first = with_defaults(methods[0], {}, on_task)
    conditions = {"train.batch_size": TrainSettings.parse(first["train"]).batch_size}
    text = {"data.tokenizer": DataSettings.parse(first["data"]).tokenizer, "data.read_trees": True}
    return conditions if on_task else conditions | text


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

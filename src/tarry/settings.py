"""Typed, strict settings, and the routing of loose `key=value` pairs to the section that owns them."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from tarry.errors import TarryError, nearest


class Settings(BaseModel):
    """Base of every group of settings. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it is not a switch")
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise TarryError(reason) from None
            name = problem["loc"][0]
            if problem["type"] == "missing":
                raise TarryError(f"the setting {name} is missing; give it a value") from None
            given = values.get(str(name))
            raise TarryError(f"{name} cannot be {given!r}: {reason[0].lower()}{reason[1:]}") from None

    def refuse_changed(self, *names: str, because: str) -> None:
        """For validators: a setting that would change nothing must stay at its default."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect {because}; leave it out")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested tables as dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def distribute(values: Mapping[str, Any], sections: Mapping[str, type[Settings]]) -> dict[str, dict[str, Any]]:
    """Sort values into sections. A key is `section.name`, or a bare name that one section alone has."""
    full_names = [f"{section}.{name}" for section, kind in sections.items() for name in kind.model_fields]
    sorted_values: dict[str, dict[str, Any]] = {section: {} for section in sections}
    for key, value in flatten(values):
        matches = [full for full in full_names if key in (full, full.partition(".")[2])]
        if not matches:
            valid = full_names if "." in key else [full.partition(".")[2] for full in full_names]
            raise TarryError(
                f"there is no setting {key!r} in {', '.join(sections)}; the nearest is {nearest(key, valid)!r}"
            )
        if len(matches) > 1:
            raise TarryError(f"the setting {key!r} is ambiguous; write {' or '.join(matches)}")
        section, _, name = matches[0].partition(".")
        sorted_values[section][name] = value
    return sorted_values


def last_value(values: Mapping[str, Any], full_name: str, default: str) -> str:
    """A setting that is needed before the sections are known, under its full or its bare name."""
    found = [x for key, x in flatten(values) if key in (full_name, full_name.partition(".")[2]) and x is not None]
    return str(found[-1]) if found else default


def name_and_values(text: str) -> tuple[str, dict[str, str]]:
    """From `name,key=value,key=value`."""
    name, *assignments = (part.strip() for part in text.split(","))
    if bare := [own for own in assignments if "=" not in own]:
        raise TarryError(f"{bare[0]!r} in {text} is not key=value; write several values as 2-6 or 2+4+8")
    return name, {key.strip(): value.strip() for key, _, value in (own.partition("=") for own in assignments)}

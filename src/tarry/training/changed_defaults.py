"""The defaults that each version of the run record changed. An older run resumes with those that it started with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tarry.errors import TarryError
from tarry.outputs import RUN
from tarry.settings import Settings
from tarry.training.folder import DEFAULTS_VERSION, RunFolder

ROUTING = ("router_factor", "runs_first_token", "spared_layers")
TUNING = ("steps", "learning_rate", "calibration_tokens")
# A run's identity records these settings. They are listed by the version that changed them, by method and by section.
CHANGED: dict[int, dict[str, dict[str, tuple[str, ...]]]] = {
    2: {
        "mod": {"mod": (*ROUTING, "update_weight"), "retrofit": TUNING},
        **{name: {name: ROUTING, "retrofit": TUNING} for name in ("sdt", "stt", "stt-dynamic")},
        "eve": {"eve": ("training_samples", "scoring_samples")},
        "hybrid": {"hybrid": ("swap_steps", "recall_share")},
        "early-exit": {"early-exit": ("probe_factor", "exit_learning_rate"), "retrofit": ("steps", "backbone")},
    },
    3: {
        "hybrid": {"hybrid": ("keep", "selection")},
        "channels": {"channels": ("relative_inputs",)},
        **{name: {name: ("beta_schedule", "prediction_loss")} for name in ("sdt", "stt")},
    },
}
# The identity leaves out what chooses the default budget, so these are the values from before each version.
UNRECORDED: dict[int, dict[str, dict[str, Any]]] = {3: {"channels": {"max_kl": None, "max_loss": 0.05}}}


def defaults_version(out: Path) -> int:
    """Returns the version of the defaults that the folder's run started with, or that a new run there would."""
    folder = RunFolder(out.expanduser())
    version = folder.record.get("defaults_version", 1) if folder.record else DEFAULTS_VERSION
    if not isinstance(version, int) or version < 1:
        raise TarryError(f"{folder.path / RUN} is damaged (at its defaults_version); restore it from a copy")
    return version


def earlier_defaults(out: Path, sections: Mapping[str, type[Settings]]) -> dict[str, dict[str, Any]]:
    """Returns, by section, the values that an older run in this folder has for the changed settings."""
    identity = RunFolder(out.expanduser()).record.get("identity", {})
    earlier: dict[str, dict[str, Any]] = {name: {} for name in sections}
    for version in range(defaults_version(out) + 1, DEFAULTS_VERSION + 1):
        for method in sections:
            if "retrofit" in sections:
                earlier["retrofit"] |= UNRECORDED.get(version, {}).get(method, {})
            for name, keys in CHANGED[version].get(method, {}).items():
                if name in sections and isinstance(recorded := identity.get(name), dict):
                    earlier[name] |= {key: recorded.get(key, sections[name].model_fields[key].default) for key in keys}
    return earlier

"""Defaults that changed in version 2 of the run record. An older run resumes with the values that it started with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tarry.settings import Settings
from tarry.training.folder import RunFolder

ROUTING = ("router_factor", "runs_first_token", "spared_layers")
TUNING = ("steps", "learning_rate", "calibration_tokens")
CHANGED: dict[str, dict[str, tuple[str, ...]]] = {  # by method, and then by section
    "mod": {"mod": (*ROUTING, "update_weight"), "retrofit": TUNING},
    **{name: {name: ROUTING, "retrofit": TUNING} for name in ("sdt", "stt", "stt-dynamic")},
    "eve": {"eve": ("training_samples", "scoring_samples")},
    "hybrid": {"hybrid": ("swap_steps", "recall_share")},
    "early-exit": {"early-exit": ("probe_factor", "exit_learning_rate"), "retrofit": ("steps", "backbone")},
}


def earlier_defaults(out: Path, sections: Mapping[str, type[Settings]]) -> dict[str, dict[str, Any]]:
    """Returns, by section, the values that an older run in this folder has for the changed settings."""
    record = RunFolder(out.expanduser()).record
    identity = {} if "defaults_version" in record else record.get("identity", {})
    earlier: dict[str, dict[str, Any]] = {name: {} for name in sections}
    for method in sections:
        for name, keys in CHANGED.get(method, {}).items():
            if name in sections and isinstance(recorded := identity.get(name), dict):
                earlier[name] = {key: recorded.get(key, sections[name].model_fields[key].default) for key in keys}
    return earlier

"""Recognises the base of an adapter of Tarry 0.1, which has no adapter_base.json."""

from collections.abc import Callable
from pathlib import Path

from tarry.checkpoint import adapter
from tarry.checkpoint.model import Model
from tarry.checkpoint.tensors import distinct_state, open_tensors
from tarry.checkpoint.weight_files import THRESHOLDS_PREFIX
from tarry.errors import TarryError
from tarry.files import read_json
from tarry.outputs import RUN


def is_base_of_run(folder: Path, load_base: Callable[[], Model]) -> bool:
    """Only the run's record has a fingerprint: that of the base as the run loaded it. Without one, any base passes."""
    identity = read_json(folder / RUN).get("identity") if (folder / RUN).is_file() else None
    if not isinstance(identity, dict) or not identity.get("start_from"):
        return True
    try:
        base = load_base()
    except TarryError:  # Either it fits in memory only in a narrower format, or loading it will report the fault.
        return True
    if base.fingerprint() == identity["start_from"]:
        return True
    # The base may have been given another default budget since. The adapter has the one of that time.
    name = f"{THRESHOLDS_PREFIX}default"
    if (folder / adapter.THRESHOLDS).is_file() and name in (state := distinct_state(base)):
        with open_tensors(folder / adapter.THRESHOLDS) as file:
            state[name].copy_(file.get_tensor(name))
    return base.fingerprint() == identity["start_from"]

"""The options of `from_pretrained`, as those of `tarry.load`."""

from pathlib import Path
from typing import Any

import torch

from tarry.checkpoint.hub import locate
from tarry.checkpoint.loading import MODEL_FILES
from tarry.errors import TarryError
from tarry.model.core.weights import storage_name

HUB = ("revision", "token", "cache_dir", "force_download", "local_files_only")
WITHOUT_EFFECT = {"trust_remote_code", "low_cpu_mem_usage", "use_safetensors", "weights_only", "adapter_kwargs"}


def located(source: str | Path, options: dict[str, Any]) -> Path:
    """Takes its own from the options."""
    inner, hub = options.pop("subfolder", None) or "", {name: options.pop(name) for name in HUB if name in options}
    return locate(source, [Path(inner, name).as_posix() for name in MODEL_FILES], large=True, **hub) / inner


def placement(options: dict[str, Any]) -> dict[str, Any]:
    """`weights` and `device`. Any other option that would change something is refused."""
    dtype, older, weights, devices = (options.pop(x, None) for x in ("dtype", "torch_dtype", "weights", "device_map"))
    for name, value in options.items():
        if value not in (None, False) and name not in WITHOUT_EFFECT and not name.startswith("_"):
            remedy = "pass weights='int8'" if "quant" in name or "bit" in name else "leave it out"
            raise TarryError(f"a Tarry model does not support {name}; {remedy}")
    if len(places := set(devices.values()) if isinstance(devices, dict) else {devices}) != 1:
        raise TarryError("a Tarry model lies on one device; give a device_map that names one")
    if weights is None and (dtype := dtype or older) not in (None, "auto"):
        weights = storage_name(dtype)
    place = places.pop()
    return {"weights": weights, "device": torch.device(place) if isinstance(place, int) else place or "cpu"}

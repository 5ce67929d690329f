"""PEFT's LoRA adapters: merging one into weights as they load, and writing one."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tarry.checkpoint.families import FAMILIES, Family
from tarry.checkpoint.tensors import open_tensors, save_tensors
from tarry.errors import TarryError, first_line
from tarry.files import read_json, write_json
from tarry.formats.matrix import Matrix

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# PEFT has no such file. It holds the routing thresholds that were calibrated with the adapter.
THRESHOLDS = "adapter_thresholds.safetensors"
BASE = "adapter_base.json"  # It holds the base's fingerprint, since PEFT warns of an unknown key in its config.
FILES = (CONFIG, WEIGHTS, THRESHOLDS, BASE)

PREFIX = "base_model.model."
ROLE = re.compile(
    r"(.+?)\.(?:base_layer\.)?(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|weight|bias)(\.weight)?"
)
# With one of these set, an adapter is more than a change to the base's weights, or needs a changed base.
UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
MIN_KEPT = 0.95  # A merge that keeps a smaller share of an update has lost it.
MEASURED_ROWS = 64  # The share is measured on this many rows of each matrix.


class LoRAWeights(NamedTuple):
    down: Tensor  # A [rank, inputs]
    up: Tensor  # B [outputs, rank]


class Base(NamedTuple):
    """The model that a run adapts."""

    name: str  # an absolute path, or a hub name
    modules: Mapping[str, str]  # the checkpoint's names, where they are not Tarry's
    fingerprint: str


class RoundedUpdate:
    """How much of an adapter's update survives a merge into weights that are already rounded to a format.

    Such a weight rounds back to itself unless its update is over half a step. A wider base's weights lie anywhere
    between the steps, so rounding them adds noise but keeps the update on average.
    """

    def __init__(self, weight_format: type[Matrix]) -> None:
        self._format, self._kept, self._whole = weight_format, 0.0, 0.0

    @torch.no_grad()
    def add(self, base: Tensor, merged: Tensor) -> None:
        """Takes a matrix, or its first rows, before and after the merge."""
        rows = min(MEASURED_ROWS, len(base), len(merged))
        if base.shape[1:] != merged.shape[1:]:  # Loading refuses this matrix.
            return
        base, merged = base[:rows].float(), merged[:rows].float()
        rounded = self._format.of(merged).dense(torch.float32)
        self._kept += float(((rounded - base) * (merged - base)).sum())
        self._whole += float((merged - base).square().sum())

    @property
    def kept(self) -> float:
        """The rounded update's projection on the true one, as a share of that."""
        return self._kept / self._whole if self._whole else 1.0

    @property
    def is_lost(self) -> bool:
        return self.kept < MIN_KEPT


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self._config = folder, read_json(folder / CONFIG)
        if (kind := self._config.get("peft_type")) != "LORA":
            raise self._error(f"its peft_type is {kind!r}, and Tarry reads LORA")
        if unsupported := [name for name in UNSUPPORTED if self._config.get(name)]:
            raise self._error(f"it has {unsupported[0]}, which Tarry does not")
        if (start := self._config.get("init_lora_weights", True)) not in PLAIN_INITIALISATIONS:
            raise self._error(f"its init_lora_weights, {start!r}, changes the base model too")
        if not (folder / WEIGHTS).is_file():
            raise TarryError(f"{folder} has no {WEIGHTS}; convert other formats first, as a pickle can run code")
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by the module's name in PEFT, and by role
        with open_tensors(folder / WEIGHTS) as file:
            for name in file.keys():  # noqa: SIM118
                if not (match := ROLE.fullmatch(name.removeprefix(PREFIX))):
                    raise self._error(f"it holds {name}, which Tarry cannot merge")
                self._modules[match[1]][match[2]] = file.get_tensor(name)
        self._unmerged, self._by_name = set(self._modules), dict[str, str]()

    @property
    def names_base(self) -> bool:
        return bool(self._config.get("base_model_name_or_path"))

    @property
    def base(self) -> str:
        """The folder or hub name of the model that it adapts."""
        name, revision = self._config.get("base_model_name_or_path"), self._config.get("revision")
        if not name or not isinstance(name, str):
            raise TarryError(f"{self.folder / CONFIG} names no base model; set its base_model_name_or_path")
        return f"{name}@{revision}" if revision and not Path(name).is_dir() else name

    def base_fingerprint(self) -> Any:
        """The fingerprint of the weights that it was trained on, or None if it has no record of them."""
        return read_json(self.folder / BASE).get("fingerprint") if (self.folder / BASE).is_file() else None

    def shape_changes(self) -> dict[str, Any]:
        """An adapter that changes the embedding or the head unties the two, and may have added tokens."""
        changes: dict[str, Any] = {}
        for module, tensors in self._modules.items():
            if FAMILIES["llama"].tarry_names(module)[0] in ("embedding", "head"):
                changes["tied"] = False
                changes |= {"vocab_size": len(tensors["weight"])} if "weight" in tensors else {}
        return changes

    def merge(self, family: Family, names: tuple[str, ...], read: Callable[[], Tensor]) -> Tensor | None:
        """The base's tensor that has these names in Tarry, with the adapter applied; None if that leaves it alone."""
        role = names[0].rpartition(".")[2]
        if (module := self._modules_by_name(family).get(names[0].removesuffix(f".{role}"))) is None:
            return None
        self._unmerged.discard(module)
        return self._merged_weight(module, read()) if role == "weight" else self._modules[module].get(role)

    def check_merged(self, family: Family, skipped: Iterable[str]) -> None:
        """`skipped` names the base's tensors that were not read."""
        modules = self._modules_by_name(family)
        if unmerged := self._unmerged - {modules.get(name.rpartition(".")[0]) for name in skipped}:
            raise TarryError(
                f"the adapter in {self.folder} has {min(unmerged)}, which its base lacks; "
                "use the model that it was trained on"
            )

    def _modules_by_name(self, family: Family) -> dict[str, str]:
        self._by_name = self._by_name or {family.tarry_names(module)[0]: module for module in self._modules}
        return self._by_name

    def _merged_weight(self, module: str, weight: Tensor) -> Tensor:
        tensors = self._modules[module]
        weight = tensors.get("weight", weight).float()
        is_embedding = "lora_embedding_A" in tensors
        down, up = (tensors.get(f"lora_embedding_{x}" if is_embedding else f"lora_{x}") for x in "AB")
        if down is None and up is None:
            return weight
        if down is None or up is None:
            raise TarryError(f"{self.folder / WEIGHTS} has only half of {module}; restore it or download it again")
        try:
            alphas = self._config.get("alpha_pattern") or {}
            matches = (alpha for pattern, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
            alpha = next(matches, self._config.get("lora_alpha", 8))
            scale = alpha / (math.sqrt(len(down)) if self._config.get("use_rslora") else len(down))
            factors = (down.T, up.T) if is_embedding else (up, down)
            weight = weight.addmm(*(factor.float() for factor in factors), alpha=scale)
            if (magnitude := tensors.get("lora_magnitude_vector")) is not None:  # DoRA
                inputs = 0 if is_embedding else 1
                weight *= magnitude.unsqueeze(inputs) / weight.norm(dim=inputs, keepdim=True)
        except (RuntimeError, TypeError, AttributeError, re.error) as error:
            raise TarryError(
                f"{module} of the adapter in {self.folder} does not fit its base ({first_line(error)}); "
                "use the model that it was trained on"
            ) from error
        return weight

    def _error(self, cause: str) -> TarryError:
        return TarryError(f"cannot load the adapter in {self.folder}: {cause}; merge it with PEFT's merge_and_unload")


def write_adapter(folder: Path, base: Base, layers: Mapping[str, LoRAWeights], alpha: float) -> None:
    """`layers` has Tarry's module names, which stay if the base is in Tarry's format."""
    by_module: dict[str, list[LoRAWeights]] = defaultdict(list)
    for name in filter(layers.__contains__, base.modules or layers):
        by_module[base.modules.get(name, name)].append(layers[name])
    rank, tensors, fused = len(next(iter(layers.values())).down), {}, {}
    for module, members in by_module.items():  # Fused layers make one adapter, of their summed rank.
        tensors[f"{PREFIX}{module}.lora_A.weight"] = torch.cat([member.down for member in members]).cpu()
        tensors[f"{PREFIX}{module}.lora_B.weight"] = torch.block_diag(*(member.up for member in members)).cpu()
        if len(members) > 1:
            fused[module.rpartition(".")[2]] = len(members)
    name, _, revision = (base.name, "", "") if Path(base.name).exists() else base.name.partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted({module.rpartition(".")[2] for module in by_module} if base.modules else by_module),
        "rank_pattern": {module: count * rank for module, count in fused.items()},
        "alpha_pattern": {module: count * alpha for module, count in fused.items()},
    }
    save_tensors(folder / WEIGHTS, tensors)
    write_json(folder / BASE, {"fingerprint": base.fingerprint})
    write_json(folder / CONFIG, config)  # It comes last, since it makes the folder an adapter.

"""The retrofit `speculative`: low-bit weights and a drafter, in one folder."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tarry.checkpoint import format
from tarry.checkpoint.loading import check_drafter, load_decoder, model_files
from tarry.checkpoint.model import Model
from tarry.checkpoint.parts import ModelInParts
from tarry.checkpoint.tensors import stored_state
from tarry.data.sources import Paths, TextSource
from tarry.errors import TarryError
from tarry.formats.lowbit.matrix import LowBitMatrix
from tarry.generation.timing import SpeculationTimes, time_speculation
from tarry.progress import progress_bar
from tarry.quantizing.job import check_can_fit, fit_identity, fit_in_folder
from tarry.quantizing.settings import QuantizeSettings, SpeculativeSettings, parse_settings
from tarry.quantizing.text import usable_openings
from tarry.settings import no_effect, split_into_sections
from tarry.training.folder import RunFolder

logger = logging.getLogger(__name__)

PURPOSE = "the retrofit speculative"
TIMED_PROMPTS, TIMED_TOKENS = 8, 64
LEAST_SPEED_UP = 1.1  # Prompt lookup alone gains up to about this much, and takes no memory.


@dataclass
class Result:
    method: str
    base: str
    base_bytes: int
    weights: str
    bytes: int
    bits: float | None  # This and the divergence are None if the base was low-bit already.
    kl_divergence: float | None
    held_out_tokens: int | None
    own_text: bool
    draft: str | None
    draft_bytes: int
    has_drafter: bool
    plain_tokens_per_second: float
    tokens_per_second: float
    speed_up: float
    tokens_per_pass: float


def retrofit_speculative(
    source: str | Path, out: Path, data: Paths, values: Mapping[str, Any], progress: bool
) -> dict[str, Any]:
    given = split_into_sections(values, {"retrofit": SpeculativeSettings})["retrofit"]
    settings = parse_settings(SpeculativeSettings, given, has_data=bool(data))
    fitting = QuantizeSettings.parse(settings.model_dump(include=set(QuantizeSettings.model_fields)))
    with RunFolder.reserve(out, model=source, data=data), format.claim(out, model_files(settings.draft), is_run=True):
        base = ModelInParts(source, PURPOSE)
        check_can_fit(base)
        keeps_weights = _is_low_bit(base) and "bits" not in given
        if keeps_weights and (unused := given.keys() - {"method", "draft"} | ({"data"} if data else set())):
            raise TarryError(no_effect(min(unused), "on weights that are low-bit already, unless bits is given"))
        text = TextSource(data, fitting) if data else None
        identity = fit_identity(base, text, fitting, out) | {"method": "speculative", "keeps_weights": keeps_weights}
        if draft := settings.draft and ModelInParts(settings.draft, "a drafter"):
            check_drafter(draft.stored, base.stored, str(settings.draft))
            check_can_fit(draft)
            identity["draft"] = draft.checksum()
        with RunFolder.claim(out, identity) as folder:
            if (result := folder.result(Result)) is not None:
                return result
            folder.update_record()

            def narrowed(name: str | Path, stage: str, data: Paths, is_ready: bool) -> tuple[Model, dict[str, Any]]:
                if is_ready:
                    return load_decoder(name, PURPOSE, device="cpu"), {}
                path, own = folder.scratch(stage), fitting if stage == "model" else _drafter_settings(fitting)
                if progress:
                    logger.warning("fitting %s to %g bits", name, own.bits)
                fit = RunFolder(path).record.get("result") or fit_in_folder(name, path, own, data, progress)
                return load_decoder(path, PURPOSE, device="cpu"), fit

            # The drafter is quick to fit, so any fault of it shows early.
            drafter = narrowed(str(settings.draft), "drafter", (), _is_low_bit(draft))[0] if draft else None
            model, fit = narrowed(source, "model", data, keeps_weights)
            model.drafter = drafter
            speeds = _time(model, progress).figures()
            has_drafter = drafter is not None and speeds["speed_up"] >= LEAST_SPEED_UP
            format.save(folder.path, model, model.tokenizer, drafter=drafter if has_drafter else None)
            result = asdict(
                Result(
                    method="speculative",
                    base=str(source),
                    base_bytes=sum(path.stat().st_size for path in base.files.paths),
                    weights=model.weights,
                    bytes=_size(model),
                    bits=fit.get("bits"),
                    kl_divergence=fit.get("kl_divergence"),
                    held_out_tokens=fit.get("held_out_tokens"),
                    own_text=not data,
                    draft=settings.draft,
                    draft_bytes=_size(drafter) if drafter else 0,
                    has_drafter=has_drafter,
                    **speeds,
                )
            )
            folder.finish(result)
            return result


def _is_low_bit(parts: ModelInParts) -> bool:
    return parts.stored.quantized == LowBitMatrix.name


def _drafter_settings(fitting: QuantizeSettings) -> QuantizeSettings:
    """A drafter is fitted on its own text, since the user's may be in the model's chat template."""
    shared = fitting.model_dump(include={"fit_tokens", "validation_tokens", "seed"})
    return QuantizeSettings.parse(shared | {"bits": SpeculativeSettings().bits})


def _size(model: Model) -> int:
    return sum(tensor.nbytes for tensor in stored_state(model).values())


def _time(model: Model, progress: bool) -> SpeculationTimes:
    """On openings of every kind, one at a time."""
    tokenizer, new_tokens = model.require_tokenizer(), min(TIMED_TOKENS, model.context_limit // 2)
    openings = [tokenizer.encode(text) for text in usable_openings(model)] or [[0]]
    prompts = [openings[nth * len(openings) // TIMED_PROMPTS] for nth in range(TIMED_PROMPTS)]
    time_speculation(model, openings[-1:], new_tokens // 2)
    parts = []
    with progress_bar("timing", len(prompts), show=progress) as advance:
        for prompt in prompts:
            parts.append(time_speculation(model, [prompt], new_tokens))
            advance(len(parts), "")
    return SpeculationTimes.total(parts)

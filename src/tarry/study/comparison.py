"""`tarry.compare`: several methods, trained alike and reported side by side."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tarry.checkpoint.loading import load
from tarry.checkpoint.model import Model
from tarry.data.sources import Paths
from tarry.data.tasks.task import Task
from tarry.devices import choose_device
from tarry.errors import TarryError, first_line
from tarry.evaluation.machine import describe_device
from tarry.files import read_json, write_json
from tarry.study import measuring, summary
from tarry.study.footprint import MEASURES, Footprint, footprint, matched
from tarry.study.material import Materials
from tarry.study.plan import VALIDATIONS, CompareSettings, Entrant, digest, read_plan, reference_of
from tarry.study.report import write_report
from tarry.study.summary import Record
from tarry.training.folder import RunFolder
from tarry.training.run import train

logger = logging.getLogger(__name__)

SECONDS_TO_SET_UP = 3  # of each run


def compare(
    methods: str | Sequence[str] | None = None,
    *,
    data: Paths = (),
    test: Paths = (),
    out: str | Path = "runs/compare",
    estimate_only: bool = False,
    progress: bool = False,
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> dict[str, Any]:
    """Train each method on the same tokens, over several seeds, and write a report at the top of `out`.

    Beside those of `train`, the settings are `seeds`, `match`, `learning_rates`, `sweep={key: values}` and
    `entrants={name: settings}`. A finished run is never repeated, and a failed one is reported.
    Returns the report's numbers, with its `folder`.
    """
    listed = {} if methods is None else {"methods": methods}
    plan, entrants = read_plan({**(settings or {}), **more_settings, **listed})
    with RunFolder.claim(Path(out), {"method": "compare"}) as folder:
        try:
            contest = Contest(plan, folder, Materials(folder, data, test, plan.test_tokens, progress), progress)
            entrants = contest.prepare(entrants)
            estimate = contest.estimate(entrants)
            if progress and estimate["runs_left"]:
                message = "%d of %d runs are left, which takes about %d min here; if it is stopped, it resumes"
                logger.warning(message, estimate["runs_left"], estimate["runs"], math.ceil(estimate["minutes"]))
            if estimate_only:
                return estimate
            folder.note()
            result = contest.carry_out(entrants, is_tested=bool(test))
            write_report(folder.path, result)
            return {"folder": str(folder.path)} | result
        finally:
            folder.tidy()


@dataclass
class Contest:
    plan: CompareSettings
    folder: RunFolder
    materials: Materials
    progress: bool
    footprints: dict[str, Footprint] = field(default_factory=dict)
    failures: list[Record] = field(default_factory=list)

    def prepare(self, entrants: list[Entrant]) -> list[Entrant]:
        """Matched, and without those that cannot take one step."""
        ready, match = [], self.plan.match
        for entrant in entrants:
            material, reference = self.materials.of(entrant), reference_of(entrant, entrants)
            if match != "shape" and reference is not entrant:
                entrant = matched(entrant, match, MEASURES[match](reference, self.materials.of(reference)), material)
            try:
                self.footprints[entrant.label] = footprint(entrant, material)
                ready.append(entrant)
            except Exception as error:
                self._fail(entrant, error)
        self.materials.score_the_same_text()
        return ready

    def estimate(self, entrants: Sequence[Entrant]) -> Record:
        each, left, seconds = self.plan.seeds + max(0, len(self.plan.learning_rates) - 1), 0, 0.0
        for entrant in entrants:
            run, material = entrant.run, self.materials.of(entrant)
            done = sum(self._measurement(x).exists() for tried in self._trials(entrant) for x in self._seeds(tried))
            own = max(0, each - done)
            scored = run.validation_tokens * 8 if isinstance(material.scored, Task) else sum(map(len, material.scored))
            # Validating, calibrating and scoring, at a third of a step's work for each token.
            forward = ((VALIDATIONS + 10) * run.validation_tokens + 2 * scored) / 3
            steps = run.steps + forward / (run.batch_size * material.lesson.row_length)
            left += own
            seconds += own * (steps * self.footprints[entrant.label].step_seconds + SECONDS_TO_SET_UP)
        described = [self._describe(entrant) for entrant in entrants]
        return {"entrants": described, "runs": each * len(entrants), "runs_left": left, "minutes": seconds / 60}

    def carry_out(self, entrants: list[Entrant], is_tested: bool) -> Record:
        runs, search = {}, []
        for entrant in entrants:
            tried = [(run, own) for own in self._trials(entrant) if (run := self._run(own))]
            search += [run for run, _ in tried if self.plan.learning_rates]
            unsearched = None, self._trials(entrant)[0]  # the other seeds may still finish
            first, chosen = min(tried, key=lambda pair: pair[0]["validation_loss"]) if tried else unsearched
            if finished_runs := list(filter(None, [first, *map(self._run, self._seeds(chosen)[1:])])):
                runs[entrant.label] = finished_runs
        if not runs:
            raise TarryError(
                f"every run failed; the first was {self.failures[0]['entrant']}: {self.failures[0]['error']}"
            )

        finished = [entrant for entrant in entrants if entrant.label in runs]
        materials = [self.materials.of(entrant) for entrant in finished]
        models = [_load(self.folder.path / runs[x.label][0]["folder"], x) for x in finished]
        rows = []
        for entrant, speed in zip(finished, measuring.speeds(models, materials), strict=True):
            reference, own = reference_of(entrant, entrants), runs[entrant.label]
            against = reference if reference is not entrant else entrants[0]
            row = self._describe(entrant) | {"learning_rate": own[0]["learning_rate"]} | summary.averages(own) | speed
            rows.append(row | {"against": None if against is entrant else against.label})
        is_task = isinstance(materials[0].scored, Task)
        one_tokenizer = is_task or len({own.tokenizer_setting for own in materials}) == 1
        texts = {
            x.label: None if is_tested else own.scoring_identity for x, own in zip(finished, materials, strict=True)
        }
        summary.judge(rows, runs, metric := "loss" if one_tokenizer else "bits_per_byte", texts)
        return {
            "data": materials[0].source.name,
            "scored_on": "test" if is_tested or is_task else "validation",
            "metric": metric,
            "match": self.plan.match,
            "device": describe_device(choose_device(finished[0].run.device)),
            "entrants": rows,
            "curves": {label: summary.mean_curves(own) for label, own in runs.items()},
            "runs": [{name: x for name, x in run.items() if name != "curves"} for own in runs.values() for run in own],
            "search": [{name: run[name] for name in ("entrant", "learning_rate", "validation_loss")} for run in search],
            "failures": self.failures,
        }

    def _describe(self, entrant: Entrant) -> Record:
        shape, run, cost = entrant.config.shape, entrant.run, self.footprints[entrant.label]
        return {
            "entrant": entrant.label,
            "method": entrant.method,
            **{name: getattr(shape, name) for name in ("layers", "width", "ffn_width")},
            "training_tokens": run.steps * run.batch_size * self.materials.of(entrant).lesson.row_length,
            **{name: getattr(cost, name) for name in ("parameters", "training_flops", "training_bytes")},
        }

    def _trials(self, entrant: Entrant) -> list[Entrant]:
        return [entrant.changed({"train.learning_rate": rate}) for rate in self.plan.learning_rates] or [entrant]

    def _seeds(self, entrant: Entrant) -> list[Entrant]:
        return [entrant.changed({"train.seed": entrant.run.seed + nth}) for nth in range(self.plan.seeds)]

    def _path(self, entrant: Entrant) -> Path:
        """Named by all that it depends on, so that other comparisons in this folder can share it."""
        material = self.materials.of(entrant)
        identity = digest(entrant.identity(), material.text_identity)
        method = re.sub(r"\s", "", entrant.method)
        path = self.folder.path / "runs" / f"{method}-seed{entrant.run.seed}-{identity}"
        with suppress(OSError):  # the settings name a tokenizer, which may since have changed under that name
            if (path / "tokenizer.json").read_bytes() != (current := material.tokenizer.files["tokenizer.json"]):
                return path.with_name(f"{path.name}-{digest(current.hex())}")
        return path

    def _measurement(self, entrant: Entrant) -> Path:
        return self._path(entrant) / f"measured-{self.materials.of(entrant).scoring_identity}.json"

    def _run(self, entrant: Entrant) -> Record | None:
        """None if it failed."""
        path, place = self._path(entrant), self._place(entrant)
        place["folder"] = path.relative_to(self.folder.path).as_posix()
        with suppress(TarryError):  # missing or damaged
            if RunFolder(path).is_finished():
                return place | read_json(self._measurement(entrant))
        if self.progress:
            logger.warning("%s, seed %d, in %s", entrant.label, entrant.run.seed, path)
        material = self.materials.of(entrant)
        settings = {key: x for key, x in entrant.settings.items() if key != "model.vocab_size"}
        try:
            if not RunFolder(path).is_finished():
                settings["data.tokenizer"] = material.tokenizer_setting
                train(entrant.method, data=self.materials.data, out=path, progress=self.progress, settings=settings)
            result, measured = RunFolder(path).record["result"], measuring.scores(_load(path, entrant), material)
            if not math.isfinite(measured["loss"]):
                raise TarryError("its loss is not finite")
            measured |= {"validation_loss": result["validation"]["loss"], **measuring.history(path, result["tokens"])}
            write_json(self._measurement(entrant), measured)
        except Exception as error:
            self._fail(entrant, error)
            return None
        return place | measured

    @staticmethod
    def _place(entrant: Entrant) -> Record:
        return {"entrant": entrant.label, "seed": entrant.run.seed, "learning_rate": entrant.run.learning_rate}

    def _fail(self, entrant: Entrant, error: Exception) -> None:
        cause = first_line(error) if isinstance(error, TarryError) else f"{type(error).__name__}: {first_line(error)}"
        logger.warning("%s, seed %d, failed: %s", entrant.label, entrant.run.seed, cause)
        self.failures.append(self._place(entrant) | {"error": cause})


def _load(path: Path, entrant: Entrant) -> Model:
    return load(path, weights="float32", device=entrant.run.device)

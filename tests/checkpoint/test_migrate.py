"""Every setting is stored, and what was stored or hashed without some of them is still recognised."""

import json
import shutil
from pathlib import Path

import pytest

import tarry
from tarry.checkpoint import format
from tarry.checkpoint.tensors import stored_state
from tarry.migrate.records import ADDED, todays_config, todays_run, without_added
from tarry.retrofitting.hybrid import HybridSettings
from tarry.retrofitting.settings import RetrofitSettings
from tarry.study.plan import digest, read_plan
from tarry.training.settings import DataSettings, TrainSettings

RELEASED = Path(__file__).parent / "released"
MODELS = sorted(RELEASED.glob("*/models/*"))


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("folder", MODELS, ids=[f"{path.parts[-3]}/{path.name}" for path in MODELS])
def test_a_stored_config_gains_every_setting_and_keeps_its_hash(folder):
    """A new setting of a model fails here until it is listed in ADDED."""
    stored, values = read(folder / "config.json"), tarry.load(folder, device="cpu").config.values()
    assert todays_config(stored)["settings"] == values
    assert json.dumps(without_added(values)) == json.dumps(without_added(stored["settings"]))


@pytest.mark.parametrize(
    ("run", "section", "kind"),
    [
        ("dense", "train", TrainSettings),
        ("dense", "data", DataSettings),
        ("hybrid", "retrofit", RetrofitSettings),
        ("hybrid", "hybrid", HybridSettings),
    ],
)
def test_a_stored_identity_gains_every_setting(run, section, kind):
    """So does a new setting of a run."""
    path = RELEASED / "format-1" / "earlier-defaults" / run / "run.json"
    names = kind().identity() if hasattr(kind, "identity") else kind.model_fields
    assert set(todays_run(read(path), path)["identity"][section]) == set(names) - {"method", "size", "encoding"}


def test_a_setting_at_its_default_is_stored(tmp_path):
    tarry.build("sdt+eve", vocab_size=9).save(tmp_path)
    stored = read(tmp_path / "config.json")["settings"]
    assert all(set(ADDED[section]) < set(stored[section]) for section in ("model", "sdt", "eve"))


def test_a_stored_model_keeps_its_fingerprint():
    assert tarry.load(RELEASED / "format-1/models/eve", device="cpu").fingerprint() == "05ba40df0f03a65b"


def test_a_comparison_keeps_the_hashes_in_its_folders_names():
    def hashes(**settings):
        return [digest(candidate.identity()) for candidate in read_plan(settings)[1]]

    expected = ["24ee932f70", "1980fba024", "8ad8e5812c", "81431420b9", "3dd6c89eb3"]
    assert hashes(methods="dense,mod,eve,early-exit,stt-dynamic") == expected
    assert hashes(methods="lstm") == ["651d78e7b9"]
    gate = {"beta_schedule": "cosine", "prediction_loss": 0.05}
    assert hashes(methods="sdt", keep_best=True, norms="post", too_long="cut", **gate) == ["b7b55ba165"]


def test_a_stored_hybrid_that_keeps_no_layer_matches_todays_defaults():
    path = RELEASED / "format-1" / "earlier-defaults" / "hybrid" / "run.json"
    record = read(path)
    record["identity"]["hybrid"]["keep"] = 0
    assert todays_run(record, path)["identity"]["hybrid"] == HybridSettings(keep=0, align_steps=1).model_dump()


def test_quantize_recognises_its_stored_result(tmp_path):
    folder = shutil.copytree(RELEASED / "format-2/models/tied-int8", tmp_path / "model")
    model, before = tarry.load(folder, device="cpu"), (folder / "config.json").read_bytes()
    format.write_once(folder, format.small_files(model, None), stored_state(model))
    assert (folder / "config.json").read_bytes() == before


@pytest.mark.parametrize("method", ["sdt", "stt", "stt-dynamic", "eve", "early-exit"])
def test_a_new_model_has_the_defaults_of_its_fields(method):
    settings = tarry.build(method, vocab_size=9).config.settings[method]
    assert settings == type(settings)()

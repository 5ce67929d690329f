import pytest
from helpers import SMALL_RUN

import tarry
from tarry.retrofitting import speculative


@pytest.fixture(scope="session")
def base(tmp_path_factory, prose):
    """The folder of a small trained dense model. Do not change it."""
    folder = tmp_path_factory.mktemp("base") / "dense"
    tarry.train("dense", data=prose, out=folder, **SMALL_RUN | {"steps": 200, "context": 64, "tied": True})
    return folder


@pytest.fixture
def retrofit(base, prose, tmp_path):
    def run(method="predictive", name="run", **settings):
        sizes = {"data": prose, "validation_tokens": 1024, "device": "cpu"}
        result = tarry.retrofit(base, method, out=tmp_path / name, **sizes | settings)
        return tarry.load(tmp_path / name, device="cpu"), result

    return run


@pytest.fixture
def speed_up(monkeypatch):
    """The texts are really generated, and only their seconds are set."""
    value, time = [2.0], speculative.time_speculation

    def timed(model, *arguments):
        return time(model, *arguments)._replace(plain_seconds=value[0] if model.drafter else 1.25, drafting_seconds=1)

    monkeypatch.setattr(speculative, "time_speculation", timed)
    monkeypatch.setattr(speculative, "TIMED_PROMPTS", 2)
    return value

import pytest
from helpers import SMALL_RUN

import tarry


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

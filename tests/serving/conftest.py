from contextlib import ExitStack

import pytest
from helpers import serving

import tarry


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda model, **values: stack.enter_context(serving(model, **values))


@pytest.fixture(scope="module")
def model(instruct):
    return tarry.load(instruct, device="cpu")


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as server:
        yield server

import pytest

from tarry.kernels.isa import INSTRUCTION_SETS, supported


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this processor has."""
    if request.param not in supported():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("TARRY_ISA", request.param)
    return INSTRUCTION_SETS[request.param]

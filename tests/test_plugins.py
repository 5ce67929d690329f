import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, SMALL_RUN, as_flags
from torch import nn

import tarry
import tarry.testing
from tarry.model import registry
from tarry.model.core.block import Pathway

EXAMPLE = ROOT / "examples" / "novelty_router.py"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry._registered))


def router(score):
    return tarry.register(type("Mine", (tarry.Router,), {"name": "mine", "score": lambda self, *given: score(*given)}))


def test_the_example_keeps_the_contract_and_decodes_natively():
    registry.load_plugin(EXAMPLE)
    tarry.testing.check("novelty", features=6)
    subject = tarry.testing.Subject("novelty")
    assert subject.run(subject.ids[:, :1]).path == "native"


def test_the_example_works_from_the_command_line_and_only_with_its_plugin(cli, corpus, tmp_path):
    train = ["train", "--method", "novelty", "--data", corpus, "--out", tmp_path / "run", *as_flags(SMALL_RUN)]
    assert cli(*train, "--plugin", EXAMPLE, "--set", "features=4")[0] == 0
    del registry._registered["novelty"]

    evaluate = ["eval", tmp_path / "run", "--data", corpus, "--budget", 0.8, "--max-tokens", 2000, "--json"]
    status, _, error = cli(*evaluate)
    assert status == 2
    assert "--plugin" in error
    assert json.loads(cli(*evaluate, "--plugin", EXAMPLE)[1])["budget_realised"] == pytest.approx(0.8, abs=0.03)


def test_an_entry_point_is_found(tmp_path):
    (tmp_path / "novelty_router.py").write_text(EXAMPLE.read_text())
    metadata = tmp_path / "novelty-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: novelty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[tarry.methods]\nnovelty = novelty_router\n")
    code = "import tarry; print(tarry.build('novelty', vocab_size=9).config.method)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "novelty\n"


def test_a_router_that_the_executor_cannot_run_still_keeps_the_contract():
    router(lambda hidden, past: hidden.median(-1).values)
    tarry.testing.check("mine")
    subject = tarry.testing.Subject("mine")
    assert subject.run(subject.ids[:, :1]).path == "pytorch"


def test_the_contract_fails_if_a_router_that_must_run_natively_does_not():
    router(lambda hidden, past: hidden.median(-1).values).must_run_natively = True
    with pytest.raises(AssertionError, match="fell back to PyTorch"):
        tarry.testing.check("mine")


@pytest.mark.parametrize(
    ("score", "clause"),
    [
        (lambda hidden, past: (hidden - hidden.mean(0))[:, 0], "causality"),
        (lambda hidden, past: hidden.roll(-1, 0)[:, 0], "causality"),
        (lambda hidden, past: (hidden @ torch.ones(hidden.shape[1], 2))[:, 0], "cost_equals_independent_count"),
    ],
)
def test_the_contract_catches_a_faulty_router(score, clause):
    router(score)
    with pytest.raises(AssertionError, match=clause):
        tarry.testing.check("mine")


def test_the_contract_refuses_to_pass_a_router_that_decides_nothing():
    router(lambda hidden, past: hidden[:, 0] * 0)
    with pytest.raises(AssertionError, match="nothing is tested"):
        tarry.testing.check("mine")


def test_a_score_of_the_wrong_shape_is_named():
    router(lambda hidden, past: hidden[:, :1])
    with pytest.raises(tarry.TarryError, match=r"one score for each token.*\[6, 1\]"):
        tarry.build("mine", vocab_size=9)(torch.zeros(2, 3, dtype=torch.long))


@pytest.mark.slow
def test_pathway_state_travels_through_selection():
    @tarry.register
    class EarlierValues(Pathway):
        name = "earlier-values"

        def __init__(self, shape, settings, layer, stack):
            super().__init__(shape, settings, layer, stack)
            self.share, self.head_size = nn.Parameter(torch.ones(())), shape.head_size

        def init_state(self, tokens):
            return tokens.with_state(earlier=tokens.hidden[:, : 2 * self.head_size].unflatten(1, (2, -1)))

        def mix_values(self, tokens, normed, values, ctx):
            mixed = values + self.share * tokens.state["earlier"]
            return tokens.with_state(earlier=values), mixed

    tarry.testing.check("mod+earlier-values", routed_layers=[0, 2])


@pytest.mark.parametrize(("name", "cause"), [("sdt", "taken"), ("Has Space", "lower-case"), ("train", "free")])
def test_a_bad_name_is_refused(name, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.register(type("Mine", (tarry.Router,), {"name": name}))


def test_a_broken_plugin_is_one_line(cli, tmp_path):
    (tmp_path / "broken.py").write_text("import tarry\n1 / 0\n")
    status, _, error = cli("methods", "--plugin", tmp_path / "broken.py")
    assert status == 2
    assert error.endswith("failed at line 2: division by zero\n")

import json

import pytest
import torch
from helpers import SMALL_RUN

import tarry
from tarry.data.sources import TextSource
from tarry.data.tokenizer_training import train_bpe
from tarry.data.tokenizing import byte_tokenizer
from tarry.evaluation.gates import CATEGORIES, categorise
from tarry.evaluation.scoring import score_rows
from tarry.evaluation.windows import text_rows

TOKENS = 640


@pytest.fixture(scope="module")
def folder(tmp_path_factory, corpus):
    out = tmp_path_factory.mktemp("satformer")
    tarry.train("satformer", data=corpus, out=out, gate_bias=True, tokenizer="bpe", **SMALL_RUN | {"steps": 40})
    return out


@pytest.fixture
def model(folder):
    model = tarry.load(folder, device="cpu").requires_grad_(False)
    model.blocks[1].pathway.gate.weight.normal_(
        generator=torch.Generator().manual_seed(0)
    )  # random weights make the gate matter
    return model


def fix_gate(model, layer, head, value):
    gate = model.blocks[layer].pathway.gate.requires_grad_(False)
    gate.weight[head], gate.bias[head] = 0, value


def test_categories(corpus):
    def names(tokenizer, text):
        return [CATEGORIES[index][:3] for index in categorise(tokenizer.encode(text), tokenizer)]

    words = train_bpe(TextSource(corpus), 400)
    assert names(words, "The cat sees the moon.\n7") == ["fun", "sem", "sem", "fun", "sem", "str", "str", "num"]
    assert names(byte_tokenizer(), "of aé—") == ["fun", "fun", "str", "sem", "sem", "sem", "str", "str", "str"]


def test_usage_agrees_with_the_trace(model, corpus):
    fix_gate(model, 2, 1, -1)
    usage = tarry.gate_usage(model, corpus, max_tokens=TOKENS)
    rows = torch.stack(list(text_rows(model, corpus, max_tokens=TOKENS)))
    gates = {site.layer: gate for site, gate in model(rows[:, :-1]).trace.signal("value_gate").items()}
    categories = torch.tensor([categorise(row, model.tokenizer) for row in rows.tolist()])[:, :-1]
    for row in usage["heads"]:
        gate = gates[row["layer"]][..., row["head"]]
        assert (row["mean_gate"], row["zero_share"]) == pytest.approx(
            (gate.mean().item(), (gate == 0).double().mean().item())
        )
    for row in usage["categories"]:
        gate = gates[row["layer"]][..., row["head"]][categories == CATEGORIES.index(row["category"])]
        assert (row["tokens"], row["mean_gate"]) == (
            len(gate),
            pytest.approx(gate.mean().item()) if len(gate) else None,
        )
    assert {"layer": 2, "head": 1, "mean_gate": 0, "zero_share": 1, "value_ratio": 0, "dead": True} in usage["heads"]


@pytest.mark.parametrize("kind", ["zero", "mean"])
def test_an_intervention_equals_editing_the_weights(model, corpus, kind):
    result = tarry.gate_intervention(model, corpus, kind, layer=1, head=0, max_tokens=TOKENS)
    reference, scored = torch.stack(list(text_rows(model, corpus, max_tokens=TOKENS))).chunk(2)
    intact, gate = score_rows(model, scored), next(iter(model(reference[:, :-1]).trace.signal("value_gate").values()))
    fix_gate(model, 1, 0, gate[..., 0].mean() if kind == "mean" else 0)
    edited = score_rows(model, scored)
    assert (result["loss"], result["loss_change"]) == pytest.approx((edited.loss, edited.loss - intact.loss), abs=1e-5)
    assert abs(result["loss_change"]) > 1e-4


def test_the_command(folder, run, corpus, cli):
    command = ["--data", corpus, "--max-tokens", TOKENS, "--gates"]
    gates = json.loads(cli("eval", folder, *command, "--gate-layer", 3, "--json")[1])["gates"]
    assert [(row["kind"], row["layer"]) for row in gates["interventions"]] == [("zero", 3), ("mean", 3)]
    assert "gates at mean (everywhere)" in cli("eval", folder, *command)[1]
    assert "no value gate ran in this sdt model" in cli("eval", run, *command)[2]
    assert "layer 0 has no gate; choose from 1 to 3" in cli("eval", folder, *command, "--gate-layer", 0)[2]

import pytest
from helpers import SMALL_RUN

import tarry

RUN = {name: value for name, value in SMALL_RUN.items() if name != "width"}


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_head_and_tokenizer_are_the_other_models_and_stay_so(corpus, tmp_path, tied):
    donor_run = SMALL_RUN | {"tied": tied, "tokenizer": "bpe", "vocab_size": 270}
    tarry.train("dense", data=corpus, out=tmp_path / "donor", **donor_run)
    tarry.train("eve", data=corpus, out=tmp_path / "eve", frozen_embeddings=tmp_path / "donor", **RUN)
    donor, model = (tarry.load(tmp_path / name, device="cpu") for name in ("donor", "eve"))
    assert model.embedding.weight.equal(donor.embedding.weight)
    assert model.head.weight.equal(donor.head.weight)
    assert model.tokenizer.encode("The cat sees rain") == donor.tokenizer.encode("The cat sees rain")
    assert model.blocks[0].ffn.output.weight.any()  # It starts at zero.


def test_a_checkpoint_with_unused_rows_can_give_them(instruct, corpus, tmp_path):
    tarry.train("dense", data=corpus, out=tmp_path, frozen_embeddings=str(instruct), **RUN)
    donor, model = (tarry.load(folder, device="cpu") for folder in (instruct, tmp_path))
    assert model.embedding.weight.equal(donor.embedding.weight[:259])


def test_a_dry_run_counts_no_gradients_or_optimiser_state_for_them(run):
    shape = tarry.load(run).config.shape
    frozen = tarry.dry_run("dense", frozen_embeddings=str(run))["memory"]
    trained = tarry.dry_run("dense", width=shape.width, tied=shape.tied)["memory"]
    size = 4 * shape.vocab_size * shape.width * (1 if shape.tied else 2)
    assert [trained[name] - frozen[name] for name in ("weights", "gradients", "optimizer")] == [0, size, 2 * size]


def test_a_comparison_can_share_them(run, corpus, tmp_path):
    report = tarry.compare("dense,eve", data=corpus, out=tmp_path, seeds=1, frozen_embeddings=str(run), **RUN)
    assert not report["failures"]
    for record in report["runs"]:
        assert tarry.load(tmp_path / record["folder"]).head.weight.equal(tarry.load(run).head.weight)


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("eve", {"width": 64}, "width is fixed at 32 by frozen_embeddings"),
        ("eve", {"tokenizer": "bpe"}, "tokenizer is fixed at"),
        ("lstm", {}, "for a decoder that trains from scratch"),
    ],
)
def test_mistakes_are_named(run, corpus, tmp_path, method, settings, message):
    with pytest.raises(tarry.TarryError, match=message):
        tarry.train(method, data=corpus, out=tmp_path / "run", frozen_embeddings=str(run), **settings)
    assert not (tmp_path / "run").exists()

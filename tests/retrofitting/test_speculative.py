import json
import shutil

import pytest
from helpers import chat, contents, sentencepiece_like

import tarry
from tarry.generation.timing import SpeculationTimes
from tarry.retrofitting import speculative

SMALL = {"fit_tokens": 256, "validation_tokens": 64}
FLAGS = [word for name, value in SMALL.items() for word in ("--set", f"{name}={value}")]


def test_the_default_retrofit_is_one_folder_with_low_bit_weights_and_a_drafter(
    cli, base, tmp_path, speed_up, cheap_drafts
):
    shutil.copytree(base, tmp_path / "small")
    command = "retrofit", base, "--draft", tmp_path / "small", "--bits", "5,5", "--out", tmp_path / "run", *FLAGS
    status, printed, _ = cli(*command)
    result = json.loads(cli(*command, "--json")[1])
    assert (status, result["has_drafter"], result["with_drafter"]["speed_up"]) == (0, True, 2)
    assert result["with_drafter"]["tokens_per_pass"] > max(1.5, result["with_lookup"]["tokens_per_pass"])
    assert f"{result['kl_divergence']:.4f}" in next(line for line in printed.splitlines() if "with the drafter" in line)
    assert not list((tmp_path / "run").glob("unfinished-*"))

    shutil.rmtree(tmp_path / "small")
    model = tarry.load((tmp_path / "run").rename(tmp_path / "handed over"))
    assert (model.weights, model.drafter.weights) == ("low-bit", "low-bit")
    tarry.quantize(base, out=tmp_path / "alone", bits=5.5, **SMALL)
    alone, drafting = tarry.load(tmp_path / "alone"), tarry.stream(model, "The", max_new_tokens=40)
    assert "".join(piece.text for piece in drafting) == tarry.generate(alone, "The", max_new_tokens=40)
    assert (model.fingerprint(), "drafter" in drafting.drafted_by[0]) == (alone.fingerprint(), True)


def test_a_drafter_that_adds_little_to_prompt_lookup_is_left_out(cli, base, tmp_path, speed_up):
    speed_up[0] = 1.3
    status, printed, _ = cli("retrofit", base, "--draft", base, "--out", tmp_path, *FLAGS)
    assert (status, "saved without it" in printed, tarry.load(tmp_path).drafter) == (0, True, None)


@pytest.mark.parametrize(
    ("typed", "meant"), [("speculativ", "speculative"), ("prun", "prune"), ("chanels", "channels")]
)
def test_a_mistyped_method_is_given_its_nearest(base, tmp_path, typed, meant):
    with pytest.raises(tarry.TarryError, match=f"the nearest is '{meant}'"):
        tarry.retrofit(base, typed, out=tmp_path)


def test_weights_that_are_low_bit_already_are_kept(base, tmp_path, speed_up):
    tarry.quantize(base, out=(narrow := tmp_path / "narrow"), bits=5, **SMALL)
    result, kept = tarry.retrofit(narrow, draft=narrow, out=tmp_path / "run"), tarry.load(narrow).fingerprint()
    model = tarry.load(tmp_path / "run")
    assert (model.fingerprint(), model.drafter.fingerprint(), result["kl_divergence"]) == (kept, kept, None)
    for name, draft, has_drafter in (("again", None, True), ("without", False, False)):
        assert tarry.retrofit(tmp_path / "run", draft=draft, out=tmp_path / name)["has_drafter"] == has_drafter
    with pytest.raises(tarry.TarryError, match="seed has no effect on weights that are low-bit already"):
        tarry.retrofit(narrow, draft=False, out=tmp_path / "other", seed=1)


def test_a_stopped_retrofit_fits_nothing_twice(base, prose, tmp_path, speed_up, monkeypatch):
    options = {"draft": base, "data": prose, "out": tmp_path, **SMALL}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(SpeculationTimes, "figures", lambda self: 1 / 0)
        tarry.retrofit(base, **options)
    with pytest.raises(tarry.TarryError, match="holds another run: its draft"):
        tarry.retrofit(base, **options | {"draft": None})
    monkeypatch.setattr(speculative, "fit_in_folder", lambda *_: pytest.fail("it fitted again"))
    assert tarry.retrofit(base, **options)["has_drafter"]


def test_a_wrong_drafter_or_place_is_refused_before_any_work(base, tmp_path):
    tarry.build(tokenizer=sentencepiece_like()).save(other := tmp_path / "other")
    before = contents(other)
    for out, cause in ((tmp_path / "run", "other has another vocabulary"), (other, "holds other files")):
        with pytest.raises(tarry.TarryError, match=cause):
            tarry.retrofit(base, draft=other, out=out)
    assert (list(tmp_path.iterdir()), contents(other)) == ([other], before)


def test_a_predictive_run_is_repeated_without_naming_its_method(retrofit, base, prose, tmp_path):
    _, result = retrofit("predictive", fit_tokens=512)
    assert retrofit(None, fit_tokens=512)[1]["budgets"] == result["budgets"]
    tarry.load(base).save(tmp_path / "run/drafter")
    assert retrofit(None, fit_tokens=512, budget=0.9)[0].drafter is not None


def test_bench_and_inspect_show_the_drafter(cli, instruct, corpus, cheap_drafts):
    flags = "--data", corpus, "--context", 16, "--new-tokens", 20, "--rounds", 2, "--batch-size", 1, "--batch-size", 2
    rows = json.loads(cli("bench", instruct, "--draft", instruct, *flags, "--json")[1])["speculation"]
    assert [(row["batch_size"], row["tokens_per_pass"] > 1.5) for row in rows] == [(1, True), (2, True)]
    assert "tokens for each pass" in cli("bench", instruct, "--draft", instruct, *flags)[1]

    model = tarry.load(instruct, draft=instruct)
    inspection = tarry.inspect(model, chat("Hello"), new_tokens=20)
    answer = tarry.stream(model, [chat("Hello")], max_new_tokens=20, temperature=0, speculate=False)
    list(answer)
    new, rows = inspection["tokens"][-len(answer.token_ids[0]) :], inspection["maps"]["drafted"]["rows"]
    assert [token["id"] for token in new] == answer.token_ids[0]
    assert rows["model"] == [None] * (len(rows["model"]) - len(new)) + [x["drafted_by"] is None for x in new]
    assert sum(filter(None, rows["drafter"])) == [x["drafted_by"] for x in new].count("drafter") > 0
    assert "drafted" not in tarry.inspect(model, chat("Hello", "Hi"))["maps"]
    assert "new tokens in" in cli("inspect", instruct, "Hello", "--chat", "--draft", instruct)[1]

import errno
import json

import pytest
import torch
import transformers
from helpers import contents, tiny_transformers_model

import tarry
from tarry.checkpoint import format
from tarry.checkpoint.hub import HubUnreachableError


def test_tied_embeddings_survive(tmp_path):
    tarry.build("sdt", vocab_size=9, tied=True).save(tmp_path)
    loaded = tarry.load(tmp_path)
    assert loaded.head.weight is loaded.embedding.weight
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]


def test_transformers_reads_our_tokenizer(run, trained):
    reference, text = transformers.AutoTokenizer.from_pretrained(run), "Zoë likes 日本.\n"
    assert reference(text).input_ids == trained.tokenizer.encode(text) == list(text.encode())
    assert reference.eos_token_id == trained.tokenizer.end_id == 256


def test_saving_over_a_model_leaves_no_stale_tokenizer(trained, tmp_path):
    trained.save(tmp_path)
    tarry.build("dense", vocab_size=9).save(tmp_path)
    assert tarry.load(tmp_path).tokenizer is None


def test_saving_never_overwrites_another_librarys_model(tmp_path):
    tiny_transformers_model("llama").save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(tarry.TarryError, match="not Tarry's"):
        tarry.load(tmp_path).save(tmp_path)
    assert contents(tmp_path) == before


def test_a_failed_save_leaves_the_old_model_whole(trained, tmp_path, monkeypatch):
    def run_out_of_space(path, tensors):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    trained.save(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(format, "write_weights", run_out_of_space)
    with pytest.raises(tarry.TarryError, match="No space left"):
        tarry.build("dense", vocab_size=9).save(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_file_is_refused(trained, tmp_path, name, kept):
    trained.save(tmp_path)
    whole = (tmp_path / name).read_bytes().rstrip()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(tarry.TarryError, match="damaged"):
        tarry.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(trained, tmp_path):
    trained.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["format_version"]) == ("tarry", 3)
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 4}))
    with pytest.raises(tarry.TarryError, match="upgrade Tarry"):
        tarry.load(tmp_path)


def test_a_model_without_a_tokenizer_takes_ids_but_not_text(tmp_path):
    tarry.build("mod", vocab_size=9).save(tmp_path)
    loaded = tarry.load(tmp_path)
    assert loaded(torch.tensor([[1, 2]])).logits.shape == (1, 2, 9)
    with pytest.raises(tarry.TarryError, match="no tokenizer"):
        tarry.generate(loaded, ["a"])


def test_only_an_unreachable_hub_counts_as_unreachable(monkeypatch):
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fail_from(cause):
        def download(*arguments, **options):
            raise LocalEntryNotFoundError("no copy") from cause

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        with pytest.raises(tarry.TarryError) as caught:
            tarry.load("owner/model")
        return caught.type

    refusal = OSError()
    refusal.response = type("Response", (), {"status_code": 403})
    assert (fail_from(ConnectionError()), fail_from(refusal)) == (HubUnreachableError, tarry.TarryError)
    for path, expected in (("", tarry.TarryError), ("/tree/abc", HubUnreachableError)):
        refusal.response = type("Response", (), {"status_code": 404, "url": f"/api/models/owner/model{path}"})
        assert fail_from(refusal) is expected
    refusal.response = type("Response", (), {"status_code": 429})
    assert fail_from(refusal) is HubUnreachableError


def test_saving_keeps_a_tokenizer_that_is_not_ours_and_weights_that_it_would_round(trained, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(tarry.TarryError, match="json that is not Tarry's"):
        tarry.build(vocab_size=9).save(tmp_path)
    trained.save(tmp_path / "model")
    with pytest.raises(tarry.TarryError, match="would round"):
        trained.bfloat16().save(tmp_path / "model")


def test_a_tilde_means_home_when_writing_too(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    trained.save("~/model")
    assert tarry.Tokenizer.load(str(tmp_path / "model")).files == trained.tokenizer.files


def test_the_end_token_may_be_known_only_to_the_generation_config(trained):
    files = {"tokenizer.json": trained.tokenizer.files["tokenizer.json"]}
    assert tarry.Tokenizer(files | {"generation_config.json": b'{"eos_token_id": 256}'}).end_id == 256


def test_another_librarys_tokenizer_is_refused(run, trained):
    with pytest.raises(tarry.TarryError, match=r"use tarry\.Tokenizer\.load"):
        trained.tokenizer = transformers.AutoTokenizer.from_pretrained(run)

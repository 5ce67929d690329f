"""A run that an earlier release began on data that is now read in another way."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tarry

SAMPLE = Path(__file__).parent / "released" / "format-2" / "misread-conversations"
RUN = {"width": 8, "heads": 2, "kv_heads": 1, "ffn_width": 8, "layers": 1, "context": 64, "steps": 4}
RUN |= {"data": "chats.jsonl", "out": "run", "chat_template": "plain", "validation_tokens": 64, "device": "cpu"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path / "sample")
    monkeypatch.chdir(tmp_path / "sample")
    os.utime("chats.jsonl", (0, 0))  # A checkout does not keep the files' times.


def test_it_goes_on_with_the_tokens_that_it_stored(caplog):
    for _ in range(2):  # The second call finds it finished.
        tarry.train("dense", **RUN)
    assert "this run keeps that reading" in caplog.text
    with torch.no_grad():
        hidden = tarry.load("run", device="cpu")(torch.arange(48, 56)[None]).hidden
    torch.testing.assert_close(hidden, load_file("expected.safetensors")["hidden"], atol=1e-3, rtol=0)


def test_it_is_refused_once_its_data_has_changed():
    os.utime("run/tokens.bin", (1, 1))
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("</think>y", "</think>z"))
    with pytest.raises(tarry.TarryError, match="holds another run: its text"):
        tarry.train("dense", **RUN)

import gzip
import json
import os
import subprocess
import sys

import pyarrow
import pytest
from helpers import SMALL_RUN, tiny_transformers_model
from pyarrow import parquet

import tarry
from tarry import limits, memory
from tarry.cli.config_file import read_config
from tarry.data.sources import TextSource


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}' % ("a" * 1000)),
        ("a.csv", "text\n" + "a" * 1001),
    ],
    ids=["json", "csv"],
)
def test_a_record_beyond_the_limit(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(limits, "RECORD_CHARACTERS", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(tarry.TarryError, match="line 2: a record has more than"):
        TextSource(tmp_path / name).fingerprint()


@pytest.mark.parametrize("depth", [limits.NESTING, 100_000])
def test_nesting(tmp_path, depth):
    nested = "[" * depth + "]" * depth
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a", "x": {nested}}}')
    with pytest.raises(tarry.TarryError, match="line 1: it nests"):
        TextSource(tmp_path / "a.jsonl").fingerprint()
    for text in (f"x = {nested}", "a." * (depth + 1) + "b = 1", f"[{'a.' * (depth + 1)}b]"):
        (tmp_path / "a.toml").write_text(text)
        with pytest.raises(tarry.TarryError, match="it nests"):
            read_config(tmp_path / "a.toml")
    (tmp_path / "config.json").write_text(f'{{"x": {nested}}}')
    with pytest.raises(tarry.TarryError, match="damaged"):
        tarry.load(tmp_path)


@pytest.mark.parametrize("name", ["a.toml", "config.json", "tokenizer.json"])
def test_a_huge_config_is_refused_unread(trained, tmp_path, name):
    trained.save(tmp_path)
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 300_000_000)
    with pytest.raises(tarry.TarryError, match=f"{name} has over"):
        read_config(tmp_path / name) if name == "a.toml" else tarry.load(tmp_path)


def test_a_file_that_unpacks_without_end_is_stopped_early(tmp_path):
    """Each would unpack to 20 GB."""
    megabyte = b"a" * 10**6
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(megabyte) * 20_000)
    (tmp_path / "a.txt.zst").write_bytes(pyarrow.compress(megabyte, "zstd", asbytes=True) * 20_000)
    repeats = pyarrow.DictionaryArray.from_arrays([0] * 20_000, [megabyte.decode()])
    parquet.write_table(pyarrow.table({"text": repeats}), tmp_path / "a.parquet", write_statistics=False)
    for path in tmp_path.iterdir():
        with pytest.raises(tarry.TarryError, match="unpacks to more than 200 times"):
            TextSource(path).fingerprint()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layers": 10**9}, "layers cannot be"),
        ({"method": "moe", "experts": 10**9}, "experts cannot be"),
        ({"width": 2**24}, "larger than the machine's memory|needs [0-9,.]+ GB"),
        ({"width": 2**40}, "larger than the machine's memory"),
        ({"width": 8192, "ffn_width": 32_768, "layers": 1000}, r"needs 4,0\d\d.\d GB"),
    ],
)
def test_a_model_too_large_for_memory_is_not_built(settings, cause):
    with pytest.raises(tarry.TarryError, match=cause):
        tarry.build(vocab_size=9, **settings)


@pytest.mark.parametrize(("method", "settings"), [("dense", {"ffn_width": 4096}), ("lstm", {"width": 200})])
def test_memory_that_the_system_would_grant_but_does_not_have_is_refused(monkeypatch, method, settings):
    """The decoder has one tensor that is too large. The LSTM's fit one by one, but it fills them as it is built."""
    monkeypatch.setattr(memory, "capacity", lambda device: 2_000_000)
    tarry.build(method, vocab_size=9, width=16)
    with pytest.raises(tarry.TarryError, match="larger than the machine's memory"):
        tarry.build(method, vocab_size=9, **settings)


def test_a_model_too_large_for_memory_is_not_loaded(tmp_path):
    """Its weights are not even there."""
    shape = {"hidden_size": 8192, "intermediate_size": 32_768, "num_hidden_layers": 1000}
    (tmp_path / "config.json").write_text(json.dumps(tiny_transformers_model("llama").config.to_dict() | shape))
    with pytest.raises(tarry.TarryError, match=r"in int8 needs 8\d\d.\d GB, and cpu has"):
        tarry.load(tmp_path, weights="int8", device="cpu")


def test_a_model_that_fits_but_could_not_be_trained_is_refused_before_the_text_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 400_000)
    tarry.build(vocab_size=257, width=32, ffn_width=64)
    with pytest.raises(tarry.TarryError, match="training this model needs"):
        tarry.train(data=tmp_path / "absent.txt", out=tmp_path / "run", **SMALL_RUN)


PREPARE = """
import sys, tracemalloc
from pathlib import Path
from tarry.data.sources import TextSource
from tarry.data.tokenizing import byte_tokenizer
from tarry.training.corpus import prepare_corpus
from tarry.training.folder import RunFolder
from tarry.training.settings import DataSettings

for path in map(Path, sys.argv[1:]):
    tracemalloc.start()
    (source := TextSource(path)).fingerprint()
    sizes = {"length": 8, "calibration_tokens": 64, "validation_tokens": 64}
    prepare_corpus(RunFolder(path.parent), source, byte_tokenizer(), DataSettings(), **sizes, progress=False)
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""


@pytest.mark.parametrize("unit", ["no line breaks ", "nospaceseither_"])
@pytest.mark.slow
def test_preparing_ten_times_the_text_takes_no_more_memory(tmp_path, unit):
    paths = [tmp_path / str(size) / "a.txt" for size in (400_000, 4_000_000)]
    for path in paths:
        path.parent.mkdir()
        path.write_text(unit * int(path.parent.name))
    small, large = map(int, subprocess.check_output([sys.executable, "-c", PREPARE, *paths]).split())
    assert large < small + 1_000_000


def test_a_wavelength_of_zero_is_refused():
    with pytest.raises(tarry.TarryError, match="wavelengths above 0"):
        tarry.build(vocab_size=20, rope_scaling="llama3", rope_factor=8, rope_ramp=[0, 100])

"""Plain text, as the usual libraries save it and as people pipe it."""

import bz2
import io
import json
import logging
import lzma
import os
import random
import sys
import tracemalloc

import datasets
import pandas as pd
import pyarrow
import pytest
import tokenizers
from helpers import sentencepiece_like, write_records
from pyarrow import parquet

import tarry
from tarry.data import text_file, tokenizing
from tarry.data.reading import ReadingSettings
from tarry.data.sources import TextSource
from tarry.data.text_file import TextFile

TEXTS = ["Zoë sees [the] moon, {twice}.", 'A "dog"\nlikes 日本', "tea"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
FRAME = pd.DataFrame(RECORDS)


def read(path, **settings):
    return ["".join(document) for document in TextSource(path, ReadingSettings.parse(settings)).documents()]


def ids_of(path, tokenizer):
    return [token for block in tokenizing.token_blocks(TextSource(path), tokenizer) for token in block]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps(TEXTS),
        json.dumps({"version": 1, "data": RECORDS}, indent=2),
        json.dumps({"text": TEXTS}),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS[:1]) + "\n\ufeff" + json.dumps(RECORDS[1:]),
        *(FRAME.to_json(orient=orient) for orient in ("columns", "index", "split", "table")),
    ],
)
@pytest.mark.parametrize("block", [7, 1 << 20])
def test_json_in_any_layout(tmp_path, content, block, monkeypatch):
    monkeypatch.setattr(text_file, "BLOCK", block)
    (tmp_path / "a.json").write_text(content, "utf-8")
    assert read(tmp_path / "a.json") == TEXTS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[\n{"text": "a"},\n{"text":\n oops}]', "line 4: not valid JSON"),
        ('[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*comma"),
        ('[\n{"text": "a"},\n{"text": "b"}', "line 3: .*does not end"),
        ('[\n{"text": "a"},\n{"text": "b', "line 3: .*Unterminated"),
        ('[\n{"text": "a"},\n\n{"title": "b"}]', "line 4: no field 'text'"),
        ('```json\n[{"text": "a"}]\n```', "line 1: .*remove comments and Markdown fences"),
        ('[\n{"text": "a"},\n7]', "line 3: not a JSON object"),
        ('[\n{"text": "a", "text": "b"}]', "line 2: .*twice"),
        pytest.param("[" * 500_000, "line 1: .*nests", id="deeper than any Python recurses"),
    ],
)
def test_a_broken_array_gets_its_line(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(tarry.TarryError, match=cause):
        read(tmp_path / "a.json")


def test_an_array_on_one_line_is_not_held_whole(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 2000}] * 4000))
    tracemalloc.start()
    count = sum(1 for _ in TextSource(tmp_path / "a.json").documents())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 10_000_000) == (4000, True)


def test_arrow_files_and_other_archives(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(
        tmp_path / "saved", num_shards={"train": 2}
    )
    FRAME.to_feather(tmp_path / "a.feather")
    (tmp_path / "a.csv.bz2").write_bytes(bz2.compress(FRAME.to_csv().encode()))
    (tmp_path / "a.json.xz").write_bytes(lzma.compress(json.dumps(RECORDS).encode()))
    for name in ("saved/train", "a.feather", "a.csv.bz2", "a.json.xz"):
        assert read(tmp_path / name) == TEXTS
    with pytest.raises(tarry.TarryError, match="holds the splits train"):
        read(tmp_path / "saved")


@pytest.mark.parametrize(("content", "texts"), [("[1] One\r\n", ["[1] One\n"]), (json.dumps(RECORDS), TEXTS)])
def test_standard_input_can_be_read_twice(content, texts, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lzma.compress(content.encode()))))
    assert read("-") == read("-") == texts


def test_each_text_field_that_is_given_is_read(cli, run, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"title": "Rain", "body": "It rains. " * 30}] * 3)
    scored = cli("eval", run, "--data", path, "--text-field", "title", "--text-field", "body", "--json")[1]
    joined = write_records(tmp_path / "b.jsonl", [{"text": "Rain\n" + "It rains. " * 30}] * 3)
    assert scored == cli("eval", run, "--data", joined, "--json")[1]
    cli(
        "train",
        "--from",
        run,
        "--data",
        path,
        "--out",
        tmp_path / "run",
        "--steps",
        1,
        "--set",
        "text_field=title",
        "--set",
        "text_field=body",
    )
    assert json.loads((tmp_path / "run" / "run.json").read_text())["tokens"] == 3 * 305 + 2


def test_two_fields_in_a_script_without_spaces_are_not_taken_for_one(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"甲": "今天天气如何", "乙": "今天天气很好我们一起去公园散步吧"}])
    with pytest.raises(tarry.TarryError, match="once for each of several"):
        read(path)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_max_tokens_leaves_the_rest_of_a_file_unread(trained, tmp_path, name):
    (tmp_path / name).write_bytes(b'{"text": "The cat sees rain."}\n' * 200_000 + b"\0")
    assert tarry.evaluate(trained, tmp_path / name, max_tokens=64).tokens == 63
    with pytest.raises(tarry.TarryError, match="NUL"):
        tarry.evaluate(trained, tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_paths_that_are_not_unicode_work(cli, corpus, instruct, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tarry"), "propagate", False)  # pytest's workers cannot report such names.
    data, out = (tmp_path / os.fsdecode(name) for name in (b"caf\xe9.txt", b"caf\xe9"))
    data.write_bytes(corpus.read_bytes())
    for _ in range(2):
        assert (
            cli(
                "train",
                "--from",
                instruct,
                "--data",
                data,
                "--out",
                out,
                "--steps",
                1,
                "--set",
                "sequence_length=16",
                "--set",
                "validation_tokens=32",
            )[0]
            == 0
        )
    assert cli("eval", out, "--data", data, "--max-tokens", 32)[0] == 0


def test_documents_that_have_their_bos_and_eos_get_no_second(tmp_path):
    plain, marked = (
        write_records(tmp_path / f"{len(form)}.jsonl", [{"text": form}] * 3) for form in ("the", "<s>the</s>")
    )
    assert ids_of(marked, sentencepiece_like()) == [*ids_of(plain, sentencepiece_like()), 1]


def test_an_instruct_models_documents_end_with_the_end_of_text(instruct, tmp_path):
    assert ids_of(write_records(tmp_path / "a.jsonl", [{"text": "a"}] * 2), tarry.Tokenizer.load(instruct)) == [
        97,
        256,
        97,
    ]


@pytest.mark.parametrize("separator", ["\n", " ", "。"])
def test_a_long_text_gets_one_word_start_mark(tmp_path, separator, monkeypatch):
    monkeypatch.setattr(tokenizing, "PIECE", 50)
    words = ["apricot", "blackberry", "damson"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in ["?", "▁", "\n", "。", *words]], 0)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    text = separator.join(random.Random(0).choices(words, k=200))
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert (
        ids_of(tmp_path / "a.txt", tarry.Tokenizer({"tokenizer.json": backend.to_str().encode()}))
        == backend.encode(text).ids
    )


def test_a_lone_record_is_not_taken_for_a_table(tmp_path):
    assert read(write_records(tmp_path / "a.jsonl", [{"content": "a", "comments": [{"content": "b"}]}])) == ["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("start", ["", "a", "aa"])
def test_reading_part_of_a_file_may_stop_inside_a_character(tmp_path, encoding, start):
    (tmp_path / "a.txt").write_text(start + "今天天气很好" * 5000, encoding)
    assert next(TextFile(tmp_path / "a.txt", needed=10_000).blocks()).startswith(start + "今天")


def test_a_column_of_times_is_no_obstacle(tmp_path):
    times = pyarrow.array([2**60], pyarrow.timestamp("us"))
    parquet.write_table(pyarrow.table({"text": ["a b"], "created": times}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ["a b"]

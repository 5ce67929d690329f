import gzip
import json
import os

import pyarrow
import pytest
from helpers import SMALL_RUN, contents
from pyarrow import parquet

import tarry
from tarry.data.reading import ReadingSettings
from tarry.data.sources import PythonText, TextSource

TEXT = "Zoë’s café\n\ncosts 5 €.\n"
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in (TEXT, "two"))


def read(path, **options):
    return ["".join(document) for document in TextSource(path, ReadingSettings.parse(options)).documents()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    for name, content, expected in (("a é.txt", TEXT, [TEXT]), ("b.JSONL", LINES + "\n \n", [TEXT, "two"])):
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert read(tmp_path / name) == expected


def test_the_text_field_may_have_another_case_or_name(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Text": "one\u2028two", "body": "three"}', "utf-8")
    assert read(tmp_path / "a.jsonl") == ["one\u2028two"]
    assert read(tmp_path / "a.jsonl", text_field="body") == ["three"]


@pytest.mark.parametrize("record", [{"title": "a b", "Content": "c d"}, {"id": "x1", "n": 2, "Inhalt": "c d"}])
def test_the_only_field_that_could_be_the_text_is_read_and_named(tmp_path, caplog, record):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read(path) == ["c d"]
    assert repr(list(record)[-1]) in caplog.text
    with pytest.raises(tarry.TarryError, match="line 1: no field 'body'"):
        read(path, text_field="body")


@pytest.mark.parametrize(
    "record",
    [
        {"title": "a b", "summary": "a far longer one"},
        {"id": "abc1", "replies": [{"content": "hello there"}]},
        {"source": "Common Crawl", "zh": "你好世界" * 9},
        {"selftext": "a b", "link_flair_text": "c"},
    ],
)
def test_a_field_that_may_not_be_the_text_is_not_guessed(tmp_path, record):
    (path := tmp_path / "a.jsonl").write_text(2 * (json.dumps(record) + "\n"))
    with pytest.raises(tarry.TarryError, match=r"line 1: no field 'text' among .*; set text_field"):
        read(path)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".ZST", zstd), (".gz", bytes)])
def test_a_compressed_file_reads_as_what_it_holds(tmp_path, suffix, pack):
    table = f'id,text\n1,"{TEXT}"\n2,two\n'
    for name, content in (("a.jsonl", LINES), ("a.csv", table), ("a.txt", TEXT)):
        data = content.encode("utf-16")
        (path := tmp_path / (name + suffix)).write_bytes(pack(data[:9]) + pack(data[9:]))  # as `cat` joins them
        assert read(path) == [TEXT, "two"][: 1 if name == "a.txt" else 2]


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
@pytest.mark.parametrize("lost", [1, 2000])
def test_a_cut_off_archive_is_refused_or_beside_plain_text_passed_over(tmp_path, caplog, pack, lost):
    (tmp_path / "a.txt.gz").write_bytes(pack(b"packed"))
    (tmp_path / "b.txt.gz").write_bytes(pack(" ".join(map(str, range(9000))).encode())[:-lost])
    with pytest.raises(tarry.TarryError, match=r"b.txt.gz is cut off"):
        read(tmp_path)
    (tmp_path / "c.txt").write_text("plain")
    (tmp_path / "d.csv").write_text("id,text\n1,a\n2,b,c\n")
    assert read(tmp_path) == ["packed", "plain"]
    assert "b.txt.gz is cut off" in caplog.text
    assert "d.csv, line 3" in caplog.text


def test_parquet(tmp_path):
    def written(**columns):
        parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=100)
        return tmp_path / "a.parquet"

    assert read(written(id=range(300), Text=[TEXT, "two", "3"] * 100)) == [TEXT, "two", "3"] * 100
    assert read(written(id=[1], review=["so so"])) == ["so so"]
    with pytest.raises(tarry.TarryError, match=r"a.parquet, row 2: the field 'text' is null"):
        read(written(text=["a", None]))
    with pytest.raises(tarry.TarryError, match=r"no field 'text' among \['n'\]"):
        read(written(n=[1]))
    os.truncate(written(text=[TEXT]), 100)
    with pytest.raises(tarry.TarryError, match="not whole Parquet"):
        read(tmp_path / "a.parquet")


def test_a_pattern_takes_each_match_once_and_in_order(tmp_path):
    for name in ("b.txt", "a.txt", "c.md", "in/d.txt", "run/.tarry-lock", "run/e.txt", "f[1].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path / "?.txt") == ["a.txt", "b.txt"]
    assert read(tmp_path / "**") == ["a.txt", "b.txt", "c.md", "f[1].txt", "in/d.txt"]
    (tmp_path / "in").rename(tmp_path / "in [1]")
    assert read(tmp_path / "in [1]" / "*.txt") == ["in/d.txt"]
    assert read(tmp_path / "f[1].txt") == ["f[1].txt"]
    with pytest.raises(tarry.TarryError, match="no file matches"):
        read(tmp_path / "*.csv")


def test_a_folder_reads_its_tables_of_text_and_passes_over_the_others(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,text\n1,one\n")
    (tmp_path / "b.csv").write_text("name,age\nAda King,36\n")
    assert read(tmp_path) == ["one"]
    assert "b.csv" in caplog.text


def test_a_data_set_is_streamed(corpus, tmp_path):
    (folder := tmp_path / "set").mkdir()
    lines = corpus.read_text("utf-8").splitlines()
    (folder / "train.jsonl").write_text("".join(json.dumps({"content": line}) + "\n" for line in lines))
    (folder / "test.jsonl").write_text('{"content": "held back"}\n')
    assert read(f"dataset:{folder},split=test") == ["held back"]
    assert read(f"dataset:{folder},records=3") == lines[:3]
    for name, data in (("streamed", f"dataset:{folder}"), ("read", folder / "train.jsonl")):
        tarry.train(data=data, out=tmp_path / name, **SMALL_RUN)
    assert contents(tmp_path / "streamed")["model.safetensors"] == contents(tmp_path / "read")["model.safetensors"]
    for more, cause in ((",split=dev", "cannot stream .*dev"), (",spilt=test", "the nearest is 'split'")):
        with pytest.raises(tarry.TarryError, match=cause):
            read(f"dataset:{folder}{more}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x"}', r"no field 'text' among \['body'\]"),
        (b'{"text": null}', "the field 'text' is null"),
        (b'{"text": "a", "text": "b"}', "it has the field 'text' twice"),
        (b"[1]", "not a JSON object"),
        (b'{"text": "\\ud800"}', "the text has half of a surrogate"),
        (b'{"text": "caf\x81"}', "not valid utf-8"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + line)
    with pytest.raises(tarry.TarryError, match=f"a.jsonl, line 3: {cause}"):
        read(tmp_path / "a.jsonl")


def test_a_folder_is_read_in_order_and_says_what_it_passes_over(tmp_path, caplog):
    files = {"b.md": "b", "a/z.py": "a", ".git/x": "hidden", "run/.tarry-lock": "", "run/x": "log", "c.png": "\0\0"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to(tmp_path / "gone")
    assert read(tmp_path) == ["a", "b"]
    assert "c.png" in caplog.text


def test_the_built_in_text_has_prose_and_code():
    documents = ["".join(document) for document in PythonText().documents()]
    assert any('The "assert" statement' in text for text in documents)
    assert any("class ArgumentParser" in text for text in documents)

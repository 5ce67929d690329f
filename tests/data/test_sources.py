import json

import pytest

import tarry
from tarry.data.sources import PythonText, TextSource

TEXT = "Zoë’s café\n\ncosts 5 €.\n"
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in (TEXT, "two"))


def read(path, **options):
    return ["".join(document) for document in TextSource(path, **options).documents()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    for name, content, expected in (("a é.txt", TEXT, [TEXT]), ("b.JSONL", LINES + "\n \n", [TEXT, "two"])):
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert read(tmp_path / name) == expected


def test_the_text_field_may_have_another_case_or_name(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Text": "one\u2028two", "body": "three"}', "utf-8")
    assert read(tmp_path / "a.jsonl") == ["one\u2028two"]
    assert read(tmp_path / "a.jsonl", text_field="body") == ["three"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "x"}', r"no field 'text' among \['body'\]"),
        (b'{"text": null}', "the field 'text' is null"),
        (b"[1]", "not a JSON object"),
        (b'{"text": "\\ud800"}', "the text has half of a surrogate"),
        (b'{"text": "caf\xe9"}', "not valid utf-8"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_bytes(LINES.encode() + line)
    with pytest.raises(tarry.TarryError, match=f"a.jsonl, line 3: {cause}"):
        read(tmp_path / "a.jsonl")


def test_a_folder_is_read_in_order_and_says_what_it_passes_over(tmp_path, caplog):
    files = {"b.md": "b", "a/z.py": "a", ".git/x": "hidden", "run/.tarry-lock": "", "run/x": "ours", "c.png": "\0\0"}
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

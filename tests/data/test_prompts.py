"""Which field of a record is its prompt."""

import csv

import pyarrow
import pytest
from helpers import write_records
from pyarrow import parquet

import tarry
from tarry.data.prompt_files import read_prompts
from tarry.data.reading import ReadingSettings
from tarry.data.sources import TextSource

ASKED, SAID = "Why is the sky blue?", "Air scatters blue light most."
PAIR = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]


def prompts(path, **settings):
    return [record.prompt for record in read_prompts(path, ReadingSettings.parse(settings))]


def items(path, **settings):
    return [getattr(item, "messages", item) for item in TextSource(path, ReadingSettings.parse(settings)).items()]


@pytest.fixture(params=["a.jsonl", "a.csv", "a.parquet"])
def saved(request, tmp_path):
    def save(*records):
        path = tmp_path / request.param
        if path.suffix == ".parquet":
            parquet.write_table(pyarrow.Table.from_pylist(list(records)), path)
        elif path.suffix == ".csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        else:
            write_records(path, list(records))
        return path

    return save


@pytest.mark.parametrize(
    ("record", "notice"),
    [
        ({"id": 1, "user": "ada92", "text": ASKED}, None),
        ({"User": "Ada King", "Text": ASKED, "response": "ok"}, None),
        ({"id": 1, "user": "ada92", "comment": ASKED}, "'comment' is read"),
        ({"user": "ada92", "content": ASKED}, "'content' is read"),
        ({"query": "sky", "text": ASKED}, "for the field 'query', set text_field"),
        ({"input": "sky.wav", "text": ASKED}, "for the field 'input', set text_field"),
        ({"prompt": ASKED, "text": SAID}, "the fields ['text']"),
        ({"question": ASKED, "answer": SAID, "text": ASKED + SAID}, "the fields ['text']"),
        ({"prompt": ASKED, "source_text": "a b", "target_text": "c d"}, "the fields ['source_text', 'target_text']"),
        ({"id": 1, "user": "ada92", "question": ASKED}, None),
        ({"id": 1, "user": ASKED}, None),
        ({"instruction": "", "input": ASKED}, None),
    ],
)
def test_the_prompt_is_found_among_other_fields(saved, caplog, record, notice):
    assert prompts(saved(record, record)) == [ASKED] * 2
    assert notice in caplog.text if notice else not caplog.text


def test_a_table_of_prompts_is_read_in_a_folder(saved):
    assert prompts(saved({"kind": "small talk", "prompt": ASKED}).parent) == [ASKED]


@pytest.mark.parametrize("name", ["ada92", "Ada de", "Ada King Lovelace", "山田太郎", 7])
def test_a_users_name_is_not_learned_as_a_prompt(saved, name):
    path = saved(*[{"user": name, "answer": SAID}] * 2)
    assert items(path) == [[SAID]] * 2
    assert items(path, text_field="conversation")[0] == [{"role": "user", "content": str(name)}, PAIR[1]]


@pytest.mark.parametrize(
    ("asked", "answer"), [(ASKED, "answer"), ("为什么天空是蓝色的", "response"), ("Hi", "assistant")]
)
def test_what_a_user_says_is_learned_as_a_prompt(saved, asked, answer):
    assert items(saved(*[{"user": asked, answer: SAID}] * 2)) == [[{"role": "user", "content": asked}, PAIR[1]]] * 2


@pytest.mark.parametrize("empty", ["", "  ", None])
@pytest.mark.parametrize("field", ["prompt", "text", "input"])
def test_an_empty_prompt_is_skipped_with_a_notice(saved, caplog, field, empty):
    path = saved(*({"id": number, field: text} for number, text in enumerate([empty, ASKED, empty, "B"])))
    assert prompts(path) == prompts(path, text_field=field) == [ASKED, "B"]
    assert f"whose prompt is empty: 2, from {path}" in caplog.text


@pytest.mark.parametrize("titles", ["Prompts\n", "Test set, May 2024\nby Ada\n", "Prompts\n\n"])
@pytest.mark.parametrize("header", ["prompt", "Question", "text"])
def test_a_table_of_one_column_may_have_titles(tmp_path, titles, header):
    (tmp_path / "a.csv").write_text(f"{titles}{header}\n{ASKED}\nOne, two\n")
    assert prompts(tmp_path / "a.csv") == [ASKED, "One, two"]


@pytest.mark.parametrize("header", ["prompt", "text", "id,prompt", "id,text", "Title\nid,note"])
@pytest.mark.parametrize("read", [prompts, items])
def test_a_header_alone_has_no_rows(tmp_path, read, header):
    (tmp_path / "a.csv").write_text(header + "\n")
    with pytest.raises(tarry.TarryError, match="has no rows"):
        read(tmp_path / "a.csv")

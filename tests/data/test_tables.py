import csv
import io

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import tarry
from tarry.data.reading import ReadingSettings
from tarry.data.sources import TextSource

TEXTS = ['Zoë said, "café; 5 €"', "two\nlines\tand a tab", "3"]


def read(path, **options):
    return ["".join(document) for document in TextSource(path, ReadingSettings.parse(options)).documents()]


def table(rows, delimiter=",", **dialect):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("above", ["", "\n", "Text\n", "Export of May, 2024\n\n", "Reviews;;\n", "sep=;\n"])
@pytest.mark.parametrize("name", ["text", " TEXT", "Body", "comment_text", "Kommentar"])
@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, above, name, delimiter, encoding):
    rows = table([("id", name, "label"), *((n, text, "x") for n, text in enumerate(TEXTS)), (), ("",) * 3], delimiter)
    (path := tmp_path / "é a.CSV").write_text(above + rows, encoding, newline="\r\n")
    assert read(path, encoding="cp1252") == TEXTS


@given(
    st.lists(st.text(' ,;\t"\nab', min_size=1).filter(str.strip), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter, quoting, alone):
    assume(not any("\t" in text and "\n" in text for text in texts))  # whose lines could pass for rows
    rows = [[text] if alone else [text, "1"] for text in ("text", *texts)]
    (path := tmp_path_factory.mktemp("table") / "a.csv").write_text(table(rows, delimiter, quoting=quoting))
    assert read(path) == texts


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nHello, world; again\n", ["Hello, world; again"]),
        ('id, text\n1, "a, b"\n', ["a, b"]),
        ('id\ttext\n1\t"Go," she said\n2\t"Stop"\n', ['"Go," she said', '"Stop"']),
        ("id,text\n1,a\n\ufeffid,text\n2,b\n", ["a", "b"]),
        (",text,\n0,a,\n1,b\n", ["a", "b"]),
        ("type,content\ntext,hello there\nimage,a picture\n", ["hello there", "a picture"]),
        ('id\ttext\n1\t"Hello\n2\tplain\n3\tbye"\n', ['"Hello', "plain", 'bye"']),
        ("text;price, EUR\nhello;1,5\n", ["hello"]),
        ("Report:,Reviews\nDate:,2024-01-01\n\nid,text\nx,a\n", ["a"]),
        ("Reviews, May\nid,text\n1,a\n", ["a"]),
        ("Reviews\nMay, 2024\nText\na, b\nc\n", ["a, b", "c"]),
        ("```csv\nid,text\n1,a\n```\n", ["a"]),
        ("```\ntext\na\n```\n", ["a"]),
        ("Title\nid,text,2019\n1,a,2\n", ["a"]),
        ('id,"long\nname",text\n1,2,a\nID,"long\nname",Text\n3,4,b\n', ["a", "b"]),
    ],
)
def test_tables_written_by_hand_or_by_scripts(tmp_path, content, texts):
    (tmp_path / "a.csv").write_text(content, "utf-8")
    assert read(tmp_path / "a.csv") == texts


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells and the header 2; put its text in double quotes"),
        ("id,text\n1,a\nTotal\n", "line 3: the row has 1 cells"),
        ('id,text\n1,a\n2,"cut off\n3,b\n', "line 3: its quotation marks do not pair up"),
        ('id\ttext\n1\t"a ""b"" c"\n2\t"cut off', "line 3: its quotation marks"),
        ('id,text\n1,"Go," she said\n', "line 2: its quotation marks"),
        ("title,summary\na b,c d\n", "line 1: no field 'text' among .*set text_field"),
        ("1,no header here\n2,nor here\n", "line 1: no field 'text' .*add a header"),
        ("hello world\nno header\n", "line 1: no field 'text' .*add a header"),
        ("a b,poem\nc d,poem\ne f,text\ng h,poem\n", "line 1: no field 'text'"),
        ("message,type\nhello there,text\nsee this,image\n", "line 1: no field 'text'"),
        ("id,text,\n1,hello, world\n", "line 2: the row has 3 cells and the header 2"),
        ("id,text\n1,a\ntext,id\nb,2\n", "line 3: the header comes again in another order"),
        ("kind\ntext\nimage\ntext\n", "line 1: no field 'text'"),
        (
            "id,messages\n1,\"[{'role': 'user', 'content': 'Hi you'}]\"\n",
            "line 2: the field 'messages' is not valid JSON",
        ),
        ("Text,TEXT\na,b\n", "line 1: the columns .* could each be the text"),
    ],
)
def test_a_broken_or_ambiguous_table_is_refused_with_its_line(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(tarry.TarryError, match=f"a.csv, {cause}"):
        read(tmp_path / "a.csv")


def test_a_long_cell_is_read_and_the_limit_of_the_csv_module_stays(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1," + "a" * 200_000)
    previous = csv.field_size_limit(1000)
    try:
        assert (read(tmp_path / "a.csv"), csv.field_size_limit()) == (["a" * 200_000], 1000)
    finally:
        csv.field_size_limit(previous)


def test_what_is_passed_over_or_guessed_is_said(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("My title\nid,note\n1,a b\n")
    assert read(tmp_path / "a.csv") == read(tmp_path / "a.csv", text_field="NOTE") == ["a b"]
    assert "'note' is read" in caplog.text
    assert "header at line 2" in caplog.text

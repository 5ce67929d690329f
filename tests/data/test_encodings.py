"""A file gives its own text or is refused, whatever its encoding."""

import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tarry
from tarry.cli.config_file import read_config
from tarry.data.reading import ReadingSettings
from tarry.data.sources import TextSource
from tarry.data.text_file import TextFile

LEGACY = {
    "cp1252": "Après la fête, mon père a préféré rentrer à pied, très tard, le long de la rivière.",
    "cp1250": "Dobrý den, paní učitelko, jak se máte? Děkuji, dobře, ještě čekám na přítele.",
    "cp1251": "Вчера вечером мы долго гуляли по городу и говорили о том, как быстро прошло лето.",  # noqa: RUF001
    "gb18030": "今天天气很好。我们一起去公园散步。然后在湖边的小店里喝茶。",
    "cp949": "오늘은 날씨가 좋아서 우리는 공원에서 산책을 하고 차를 마셨습니다.",
    "cp932": "今日は天気がいいので、みんなで公園を散歩してから、お茶を飲みました。",
}


def read(path, **options):
    return ["".join(document) for document in TextSource(path, ReadingSettings.parse(options)).documents()]


@pytest.mark.parametrize("lines_above", [0, 100_000])
@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_encoding_is_suggested_and_never_assumed(tmp_path, encoding, lines_above):
    text = "some plain words\n" * lines_above + LEGACY[encoding]
    (path := tmp_path / "a.txt").write_text(text, encoding)
    with pytest.raises(tarry.TarryError, match=rf"line {lines_above + 1}: .* set encoding .*{encoding} \(") as refusal:
        read(path)
    letters = str(refusal.value).partition(f"{encoding} (")[2].partition(")")[0].split()
    assert letters
    assert set(letters) <= set(text)
    assert read(path, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_utf16_and_utf32_need_a_mark_or_the_setting(tmp_path, encoding):
    text = "🙂 一 café\n"
    (path := tmp_path / "a.txt").write_text("\ufeff" + text, encoding)
    assert read(path) == [text]
    path.write_text(text, encoding)
    with pytest.raises(tarry.TarryError, match="if it is UTF-16 set encoding"):
        read(path)
    assert read(path, encoding=encoding) == [text]


def test_the_setting_spares_the_unicode_files_among_legacy_ones(tmp_path):
    for encoding in ("cp1252", "utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.txt").write_text(LEGACY["cp1252"], encoding)
    assert read(tmp_path, encoding="Windows-1252") == [LEGACY["cp1252"]] * 4


def test_the_setting_applies_to_a_file_whose_bytes_are_ascii(tmp_path):
    (tmp_path / "a.txt").write_text(LEGACY["cp932"], "iso2022_jp")
    assert read(tmp_path / "a.txt", encoding="iso2022_jp") == [LEGACY["cp932"]]


def test_a_setting_that_cannot_be_right_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("title\n" + LEGACY["cp932"], "cp932")
    with pytest.raises(tarry.TarryError, match="line 2: not in the encoding cp1252"):
        read(tmp_path / "a.txt", encoding="cp1252")
    with pytest.raises(tarry.TarryError, match="no such text encoding"):
        read(tmp_path / "a.txt", encoding="rot13")


def test_a_config_is_not_told_to_set_an_encoding(tmp_path):
    (tmp_path / "a.toml").write_text('text_field = "résumé"', "cp1252")
    with pytest.raises(tarry.TarryError, match=r"line 1: .*; save the file as UTF-8$"):
        read_config(tmp_path / "a.toml")


@pytest.mark.parametrize("lines_above", [1, 200_000])
def test_damaged_utf8_is_refused_with_its_line(tmp_path, lines_above):
    (tmp_path / "a.txt").write_bytes("one café\n".encode() * lines_above + b"caf\xe9 and more")
    with pytest.raises(tarry.TarryError, match=f"line {lines_above + 1}: not valid utf-8; save the file as UTF-8"):
        read(tmp_path / "a.txt")


def test_utf16_that_is_cut_inside_a_character_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes(("a café\n" * 9000).encode("utf-16")[:-1])
    with pytest.raises(tarry.TarryError, match="save the file as UTF-8"):
        read(tmp_path / "a.txt")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("\x1b(B\x1b[m é")
@example("+/v8 ~{<:Ky~}")
@example('<meta charset="windows-1252">é')
def test_valid_utf8_is_never_misread(tmp_path_factory, text):
    (path := tmp_path_factory.mktemp("utf8") / "a.txt").write_bytes(text.encode())
    assert read(path) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_large_file_is_not_held_whole(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_text("one more café\n" * 3_000_000, encoding)
    tracemalloc.start()
    characters = sum(map(len, TextFile(path, "cp1252").blocks()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (characters, peak < 20_000_000) == (42_000_000, True)

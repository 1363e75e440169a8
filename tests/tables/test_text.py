"""A file's bytes become the text that was saved, or an error that names the line."""

import tracemalloc

import pytest

from headrace.tables.errors import InputError

WESTERN = [
    "café",
    "Zoë",
    "à",
    "Price: €5",
    "½ cup, 2×3, 5 µm ± 2",
    "It’s “fine” – really…",
    "Où est l'œuvre ? À côté.",
    "Größere Änderungen für Müller",
    "¿Qué año? ¡Mañana!",
    "“IRMÃ”, não há ação",
    "Il tipo non è un dominio, né una proprietà",
    "Hefur áhrif á Þórð",
    "Sisällöt eroavat, blåbærsyltetøy",
]
OTHER = ["Привет мир", "水", "日本語のテキストです", "😀", "Καλημέρα κόσμε", "Žluťoučký kůň"]
MARKED = ["utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
ASCII = f"{'What is a weir? ' * 60}\n" * 3000


def prompts(table) -> list[str]:
    return [row.cells["prompt"] for row in table.rows()]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", *MARKED])
@pytest.mark.parametrize("end", ["", "\n", "\r\n"])
def test_a_file_of_one_short_line(load, encoding: str, end: str) -> None:
    for text in WESTERN + OTHER * (encoding != "cp1252"):
        table = load("a.txt", (text + end).encode(encoding))
        assert (prompts(table), "encoding" in table.source.notes) == ([text], encoding == "cp1252")


@pytest.mark.parametrize("end", ["", "\n"])
def test_ascii_is_plain_utf_8(load, end: str) -> None:
    table = load("a.csv", f"prompt\nHello{end}")
    assert (table.source.notes, table.like_excel) == ({}, False)


@pytest.mark.parametrize("encoding", UNMARKED)
def test_utf_16_and_32_need_no_byte_order_mark(load, encoding: str) -> None:
    for text in WESTERN + OTHER:
        assert prompts(load("a.tsv", f"id\tprompt\n1\t{text}\n".encode(encoding))) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("start", ["BMW", "MZ", "ID3", "\x1b[31m", "+AGE-", '<meta charset="cp1252">', "a\0b"])
def test_text_may_begin_like_another_kind_of_file(load, start: str, encoding: str) -> None:
    for text in (f"{start} or tea", f"{start} or café"):
        assert prompts(load("a.txt", f"{text}\n{'x' * 200}\n\x1a".encode(encoding))) == [text, "x" * 200]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_the_first_accent_may_be_megabytes_in_and_memory_stays_bounded(load, tmp_path, encoding: str) -> None:
    load("warm.txt", "café".encode("cp1252"))  # chardet loads its models once
    (tmp_path / "a.txt").write_bytes(f"{ASCII}café\n".encode(encoding))
    tracemalloc.start()
    try:
        table = load("a.txt")
        assert tracemalloc.get_traced_memory()[1] < len(ASCII) / 2
    finally:
        tracemalloc.stop()
    assert prompts(table)[-1] == "café"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [*range(4094, 4097), *range(65534, 65537), *range(131070, 131073)])
def test_an_accent_may_lie_where_a_read_ends(load, offset: int, encoding: str) -> None:
    text = "x" * offset + "€" + "x" * 70_000
    assert prompts(load("a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"水\n{ASCII}".encode() + b"th\xe9\n", "line 3002: it is not valid utf-8"),
        (b"th\xe9\n" + "café\n".encode(), "line 2: it is neither UTF-8 nor Windows-1252"),
        *((b"th\xe9\n" + it.encode(), "line 2: it is neither UTF-8") for it in ("École à 5 €\n", "水\n", "Да\n")),
        ("Hello\nΚαλημέρα\n".encode("cp1253"), "line 2: it is neither UTF-8 nor Windows-1252"),
        ("这是一个测试文件\n".encode("gbk"), "line 1: it is neither UTF-8 nor Windows-1252"),
        ("日本語、テキスト\n".encode("cp932"), "line 1: it is not valid cp1252"),
        ("Hello\nworld".encode("utf-16")[:-1], "line 2: it is not valid utf-16"),
        (b"\x89PNG\r\n\x1a\n" + bytes(100), "it is none of CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_that_do_not_decode_are_refused(load, content: bytes, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        load("a.txt", content)


def test_a_named_encoding_overrules_the_detection(load) -> None:
    table = load("a.txt", "café".encode(), encoding="cp1252")
    assert (prompts(table), table.source.notes) == (["cafÃ©"], {})
    with pytest.raises(InputError, match="line 1: it is not valid utf-8"):
        load("a.txt", "café\n".encode("cp1252"), encoding="utf-8")

"""Files as people save them give the rows of a clean file, or a message that names the cause."""

import gzip
import json
import tracemalloc
from datetime import date, datetime

import openpyxl
import pytest

from headrace.tables import documents
from headrace.tables.errors import InputError

CLEAN = 'id,prompt\n007,"Café, ""au lait""\nplease"\n008,plain; short\n'
ROWS = [{"id": "007", "prompt": 'Café, "au lait"\nplease'}, {"id": "008", "prompt": "plain; short"}]
SEMICOLONS = 'id;prompt\n007;"Café, ""au lait""\nplease"\n008;"plain; short"\n'
TABS = 'id\tprompt\n007\t"Café, ""au lait""\nplease"\n008\tplain; short\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def cells(table) -> list[dict]:
    return [{name: row.cells.get(name) for name in table.columns} for row in table.rows()]


def workbook(path, **sheets: list[list]) -> openpyxl.Workbook:
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


SAVED = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-unmarked.csv": CLEAN.encode("utf-16-be"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "hinted.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": TABS,
    "tabs.csv": TABS,
    "unicode-text.txt": TABS.encode("utf-16"),
    "titled.csv": "Prompt\nExported 1 May, by Ann, for review\n,\n" + CLEAN,
    "titled-semicolons.csv": "Survey, May, 2026;\n" + SEMICOLONS,
    "titled.txt": ("Survey\t\n" + TABS).encode("utf-16"),
    "blank-rows.csv": "\n" + CLEAN.replace("008", "\n , \n008") + ",,\n\n",
    "spaced.csv": 'id, prompt\n007, "Café, ""au lait""\nplease"\n008, plain; short',
    "trailing-commas.csv": 'id,prompt,,\n007,"Café, ""au lait""\nplease",,\n008,plain; short,,,\n',
    "joined.csv": CLEAN.replace("008", "\ufeffid,prompt\n008"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "windows.jsonl": ("// exported\n" + LINES.replace("\n", ",\r\n\r\n")).encode("utf-16"),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS),
    "piped-array": json.dumps(ROWS, indent=2),
    "piped-line": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_a_file_has_the_same_rows(load, name: str) -> None:
    assert cells(load(name, SAVED[name])) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'id,prompt\n1,"never closed\n2,b\n3,c\n', "line 2: a quoted cell does not end"),
        ("a.csv", 'id,prompt\n1,ok\n2,"never closed\n3,"c, d"\n', "line 3: a quoted cell does not end"),
        ("a.csv", "prompt\nПривет мир\n".encode("cp1251"), "line 2: it is neither UTF-8 nor Windows-1252"),
        ("a.csv", "prompt\ncafé\n".encode() + "thé\n".encode("cp1252"), "line 3: it is not valid utf-8"),
        ("a.csv", "prompt\ncafé\n".encode("utf-8-sig") + b"th\xe9\n", "line 3: it is not valid utf-8"),
        ("a.csv", "id,prompt\n\n", "no rows below its header"),
        ("a.csv", "", "it is empty"),
        ("a.csv", gzip.compress(b"prompt\na\n", mtime=0), "gzip"),
        ("a.png", bytes(range(256)) * 4, "it is not valid cp1252 text"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0" + bytes(100), "old .xls"),
        ("a.xlsx", b"PK\x03\x04" + bytes(100), "damaged"),
        ("a.xlsx", CLEAN, "despite its name"),
        ("a.parquet", b"PAR1" + bytes(100), "damaged"),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n', "no closing ]"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}\n', "an object for each column"),
        ("a.json", '[\n{"prompt": "a"},\n{\n"prompt": b}]', "line 4: it is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_file_that_cannot_be_read_with_certainty_is_refused(load, name: str, content, cause: str) -> None:
    with pytest.raises(InputError, match=cause):
        load(name, content)


def test_a_guess_is_reported_and_can_be_overruled(load) -> None:
    table = load("a.csv", "Title\nid,prompt\n1,Žižek\n".encode("cp1250"))
    assert "Windows-1252" in table.source.notes["encoding"]
    assert "line 2" in table.source.notes["header"]
    assert cells(load("a.csv", "prompt\nПривет\n".encode("cp1251"), encoding="cp1251")) == [{"prompt": "Привет"}]


def test_commas_and_stray_quotes_are_text_where_they_can_be_nothing_else(load) -> None:
    single = load("a.csv", 'Prompt\nHello, world\n"Hi, there"\n"Great" film, that\n')
    assert [row["Prompt"] for row in cells(single)] == ["Hello, world", "Hi, there", '"Great" film, that']
    tabs = load("a.tsv", 'id\tprompt\n1\t"Unclosed\n2\tnext\n3\t"Great" film\n')
    assert [row["prompt"] for row in cells(tabs)] == ['"Unclosed', "next", '"Great" film']


def test_a_short_row_is_padded_and_a_long_one_fails_with_its_cells_kept(load) -> None:
    table = load("a.csv", "prompt,stars\nshort\nHello, world,5\n")
    assert cells(table) == [
        {"prompt": "short", "stars": None, "column_3": None},
        {"prompt": "Hello", "stars": " world", "column_3": "5"},
    ]
    assert [(row.line, "3 cells" in row.problem) for row in table.rows()] == [(2, False), (3, True)]


def test_repeated_and_missing_titles_get_names_of_their_own(load) -> None:
    table = load("a.csv", ",note,note,note_1,prompt\n0,a,b,c,d\n")
    assert table.columns == ["column_1", "note_2", "note_3", "note_1", "prompt"]
    assert cells(load("a.csv", "a,b\nc,d\n", header=False))[0] == {"column_1": "a", "column_2": "b"}


def test_a_value_that_spells_a_columns_name_is_no_header(load) -> None:
    table = load("a.csv", ",kind,text\n0,text,hello\n", wanted=["text"])
    assert (table.columns, table.count) == (["column_1", "kind", "text"], 1)


@pytest.mark.parametrize(
    ("content", "columns", "count"),
    [
        ("Prompt,v2,\nAuthor,Ann,\n,,\nid,prompt,stars\n1,a,2\n2,b,3\n", ["id", "prompt", "stars"], 2),
        ("id,role,text\n1,reply,a\n2,prompt,b\n3,reply,c\n", ["id", "role", "text"], 3),
        ("prompt\nFast, prompt, polite\nSlow\n", ["prompt"], 2),
        (",kind,prompt\n\na,prompt,b\n\nc,reply,d\n", ["column_1", "kind", "prompt"], 2),
    ],
)
def test_neither_a_note_nor_a_row_is_taken_for_the_header(load, content: str, columns: list[str], count: int) -> None:
    table = load("a.csv", content)
    assert (table.columns, table.count) == (columns, count)


@pytest.mark.parametrize("first", ['["b", "a"] is to be sorted', "[INST] Hi", "Prompt, polite, fast"])
def test_plain_text_may_begin_like_json_or_a_table(load, first: str) -> None:
    assert cells(load("a.txt", f"{first}\nHello\n")) == [{"prompt": first}, {"prompt": "Hello"}]


def test_a_single_column_with_no_header_is_the_one_that_is_wanted(load) -> None:
    assert cells(load("a.csv", "Hi\n", header=False)) == [{"prompt": "Hi"}]
    assert cells(load("a.csv", "Hi\n", header=False, wanted=["text"])) == [{"text": "Hi"}]


def test_runs_of_punctuation_are_windows_1252(load) -> None:
    text = "“Olá!”—“É ••••?” €€€€ ————"
    assert cells(load("a.csv", f"prompt\n{text}\n".encode("cp1252"))) == [{"prompt": text}]


def test_a_broken_line_of_jsonl_fails_alone(load) -> None:
    table = load("a.jsonl", '{"prompt": "a"\n"b"\n\n[{"role": "user", "content": "c"}]\n')
    broken, string, conversation = table.rows()
    assert broken.cells == {"unread": '{"prompt": "a"'} and "not JSON" in broken.problem
    assert (string.cells, conversation.line, list(conversation.cells)) == ({"prompt": "b"}, 4, ["messages"])


@pytest.mark.parametrize("chunk", range(1, 12))
def test_an_array_reads_alike_wherever_its_chunks_end(load, monkeypatch: pytest.MonkeyPatch, chunk: int) -> None:
    monkeypatch.setattr(documents, "_CHUNK", chunk)
    values = [1.5e300, 10**25 + 1, "a ] b", True, -7, "// c"]
    table = load("a.json", json.dumps(values, indent=0).replace("[", "[ // an aside, 5"))
    assert [(row.line, row.cells["prompt"]) for row in table.rows()] == list(enumerate(values, 2))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.txt"])
def test_a_file_is_never_held_whole(load, tmp_path, name: str) -> None:
    rows = [f'"{number} {"x" * 8000}"' for number in range(1000)]
    content = f"[{', '.join(rows)}]" if name == "a.json" else "\n".join(["prompt"] * (name == "a.csv") + rows)
    (tmp_path / name).write_text(content)
    tracemalloc.start()
    try:
        table = load(name)
        assert table.count == 1000
        assert tracemalloc.get_traced_memory()[1] < len(content) * 0.6
    finally:
        tracemalloc.stop()


def test_a_worksheet_gives_what_it_shows(load, tmp_path) -> None:
    rows = [
        ["Survey"],
        [],
        [None, "zip", "day", "at", "id", "prompt", "sum"],
        [None, 1234, datetime(2026, 1, 2), datetime(2026, 1, 2), 1.23456789012345e18, "a_x000D_\nb", "=1+1"],
    ]
    book = workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Data=rows)
    book["Data"]["B4"].number_format, book["Data"]["C4"].number_format = "00000", "dd/mm/yyyy"
    book.save(tmp_path / "a.xlsx")

    table = load("a.xlsx")
    dates = {"day": date(2026, 1, 2), "at": datetime(2026, 1, 2)}
    assert cells(table) == [{"zip": "01234", **dates, "id": 1234567890123450000, "prompt": "a\nb", "sum": "=1+1"}]
    assert "Data!G4 was never computed" in table.source.notes["formula"]


def test_a_merged_cell_is_in_each_row_that_it_spans(load, tmp_path) -> None:
    rows = [["Survey"], ["prompt", "topic"], [None, "(main)"], ["a", "Food"], ["b"], ["c", "Drink"], [], ["d"]]
    book = workbook(tmp_path / "a.xlsx", Data=rows)
    for span in ("A1:B1", "A2:A3", "B4:B5", "A6:A7", "B6:B7"):
        book["Data"].merge_cells(span)
    book.save(tmp_path / "a.xlsx")
    found = [(row["prompt"], row["topic"]) for row in cells(load("a.xlsx"))]
    assert found == [("a", "Food"), ("b", "Food"), ("c", "Drink"), ("d", None)]


def test_two_sheets_with_prompts_need_a_choice(load, tmp_path) -> None:
    workbook(tmp_path / "a.xlsx", May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])
    with pytest.raises(InputError, match="May, June; choose one with --sheet"):
        load("a.xlsx")
    with pytest.raises(InputError, match="no sheet 'July', only May, June"):
        load("a.xlsx", sheet="July")
    assert cells(load("a.xlsx", sheet="june")) == [{"prompt": "b"}]

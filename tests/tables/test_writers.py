"""The output keeps what the input had, and text stays text."""

import csv
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from headrace.tables.cells import as_text
from headrace.tables.errors import InputError
from headrace.tables.formats import writer_for
from headrace.tables.forms import Records
from headrace.tables.table import Outcome, Results

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "- item"]


@pytest.fixture
def write(tmp_path: Path):
    def write(table, name: str, *answers: str) -> Results:
        outcomes = [Outcome(answer, "chat", "stop") for answer in answers or ["yes"] * table.count]
        results = Results(table, zip(table.rows(), outcomes, strict=False))
        writer_for(tmp_path / name)(results, tmp_path / name)
        return results

    return write


def grid(path: Path) -> list[list[str]]:
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".jsonl", ".json"])
def test_every_format_gives_back_what_went_in(load, write, suffix: str) -> None:
    row = {"zip": "00123", "id": 12345678901234567890123, "long": 2**53 + 1, "day": "01/02/2024", "price": 0.1}
    row |= {"prompt": 'a,\t"b"\n\x1b\x00 <r>😀</r>', "tags": ["x", {"y": None}], "Answer": "gold", "error": "none"}
    write(load("in.jsonl", json.dumps(row)), f"out{suffix}", "bell\x07")

    [back] = load(f"out{suffix}").rows()
    added = {"answer_2": "bell\x07", "task": "chat", "finish_reason": "stop"}
    assert [(name, as_text(value)) for name, value in back.cells.items() if value not in (None, "")] == [
        (name, as_text(value)) for name, value in (row | added).items()
    ]


def test_half_a_character_breaks_no_writer(load, write, tmp_path: Path) -> None:
    loaded = load("in.jsonl", '{"prompt": "a\\ud83d", "b\\ud83d": 1}')
    for name in ("out.csv", "out.xlsx", "out.parquet"):
        write(loaded, name)
        assert next(load(name).rows()).cells["prompt"] == "a\ufffd"
    write(loaded, "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["prompt"] == "a\ud83d"


def test_a_sheet_keeps_repeated_titles(load, write, tmp_path: Path) -> None:
    write(load("in.csv", ",note,note,prompt\n0,a,b,c\n"), "out.csv")
    assert grid(tmp_path / "out.csv") == [
        ["column_1", "note", "note", "prompt", "answer", "task", "finish_reason", "error"],
        ["0", "a", "b", "c", "yes", "chat", "stop", ""],
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_text_never_becomes_a_formula_in_a_delimited_file(load, write, tmp_path: Path, name: str) -> None:
    harmless = ["-5", "+1.5e3", "-", "a=b"]
    results = write(load("in.json", json.dumps(FORMULAS + harmless)), name, *FORMULAS, *harmless)
    assert [row[:2] for row in grid(tmp_path / name)[1:]] == [[f"'{text}"] * 2 for text in FORMULAS] + [
        [text] * 2 for text in harmless
    ]
    assert "formula" in results.notes

    write(load("in.csv", "prompt\n@ann +44 20\n"), name, "@bob")
    assert grid(tmp_path / name)[1][:2] == ["@ann +44 20", "'@bob"]


def test_text_never_becomes_a_formula_or_an_error_in_a_workbook(load, write, tmp_path: Path) -> None:
    texts = [*FORMULAS, "#N/A"]
    write(load("in.json", json.dumps([{"=A2": text} for text in texts])), "out.xlsx", *texts)
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [cell.value for cell in sheet["B"][1:]] == texts
    assert {cell.data_type for cell in (*sheet["A"], *sheet["B"])} == {"s"}


def test_a_workbook_keeps_its_types_and_formats(load, write, tmp_path: Path) -> None:
    book = openpyxl.Workbook()
    book.active.append(["prompt", "share", "day", "done"])
    book.active.append(["a", 0.25, date(2026, 1, 2), True])
    book.active["B2"].number_format = "0%"
    book.save(tmp_path / "in.xlsx")
    write(load("in.xlsx"), "out.xlsx")
    before, after = (openpyxl.load_workbook(tmp_path / name).active[2][:4] for name in ("in.xlsx", "out.xlsx"))
    assert [(cell.value, cell.number_format) for cell in after] == [(cell.value, cell.number_format) for cell in before]


def test_text_beyond_a_cells_limit_goes_on_in_further_cells(load, write) -> None:
    answer = "😀\x01x" * 12_000
    results = write(load("in.txt", "a"), "out.xlsx", answer)
    [row] = load("out.xlsx").rows()
    assert row.cells["answer"] + "".join(text for name, text in row.cells.items() if "column" in name) == answer
    assert "Row 2" in results.notes["long"]


def test_what_a_format_cannot_hold_is_refused_beforehand() -> None:
    writer_for(Path("out.xlsx"), 1_048_575, 16_384)
    with pytest.raises(InputError, match="1,048,575 rows"):
        writer_for(Path("out.xlsx"), 1_048_576, 1)
    with pytest.raises(InputError, match="16,384 columns"):
        writer_for(Path("out.xlsx"), 1, 16_385)
    with pytest.raises(InputError, match="must end in"):
        writer_for(Path("out.txt"))


def test_parquet_keeps_its_schema_and_other_formats_every_digit(load, write, tmp_path: Path) -> None:
    original = pyarrow.table(
        {
            "prompt": pyarrow.array(["a", "b", "c"]).dictionary_encode(),
            "at": pyarrow.array([1, 2, 3], pyarrow.timestamp("ns")),
            "price": pyarrow.array([Decimal("1.10")] * 3),
            "score": pyarrow.array([0.1, float("inf"), None], pyarrow.float32()),
        }
    )
    pyarrow.parquet.write_table(original, tmp_path / "in.parquet")
    write(load("in.parquet"), "out.parquet", "x", "y")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.select(original.column_names).equals(original.slice(0, 2))
    assert written["answer"].to_pylist() == ["x", "y"]

    write(load("in.parquet"), "out.csv")
    assert grid(tmp_path / "out.csv")[1][:4] == ["a", "1970-01-01 00:00:00.000000001", "1.10", "0.1"]


def test_a_parquet_column_takes_the_type_that_holds_all_its_values(load, write, tmp_path: Path) -> None:
    rows = [
        {"whole": 1, "real": 1, "mixed": 1, "wide": 2**53 + 1},
        {"whole": "", "real": 0.5, "mixed": "a", "wide": 0.5},
    ]
    write(load("in.json", json.dumps(rows)), "out.parquet")
    types = pyarrow.parquet.read_schema(tmp_path / "out.parquet").types
    assert list(map(str, types[:4])) == ["int64", "double", "string", "string"]


def test_a_propertys_name_is_no_formula_in_a_csv(load, tmp_path: Path) -> None:
    results = Results(load("in.csv", "prompt,-x\na,b\n"), [], form=Records({"properties": {"@type": {}}}))
    writer_for(path := tmp_path / "out.csv")(results, path)
    assert grid(path)[0][:4] == ["prompt", "-x", "answer", "'@type"]


def test_a_schemas_properties_are_columns_of_their_own_types(load, tmp_path: Path) -> None:
    types = {"n": "integer", "ok": "boolean", "share": "number", "error": "string"}
    properties = {name: {"type": kind} for name, kind in types.items()}
    properties |= {name: {"type": "string", "format": name} for name in ("date", "date-time")}
    properties["tags"] = {"type": "array", "items": {"enum": ["a", "b"]}}
    answer = {"n": -3.0, "ok": True, "share": 1, "error": "=1+1", "date": "2026-03-02"}
    answer |= {"date-time": "2026-03-02T10:00:00+01:00", "tags": ["a"]}
    table, form = load("in.csv", "n;prompt\n1;a\n2;b\n"), Records({"properties": properties})
    outcomes = [Outcome(json.dumps(answer), "chat", "stop"), Outcome.failure("no")]

    def written(suffix: str) -> list[object]:
        path = tmp_path / f"out.{suffix}"
        writer_for(path)(Results(table, zip(table.rows(), outcomes, strict=True), for_excel=True, form=form), path)
        first, failed = load(path.name).rows()
        names = ["n_2", "ok", "share", "error_2", "date", "date-time", "tags"]
        assert failed.cells["error"] == "no" and not any(map(failed.cells.get, names))
        return [first.cells[name] for name in names]

    day, moment = date(2026, 3, 2), datetime(2026, 3, 2, 9, tzinfo=UTC)
    assert written("parquet") == [-3, True, 1.0, "=1+1", day, moment, ["a"]]
    assert written("xlsx") == [-3, True, 1, "=1+1", day, str(moment), '["a"]']
    assert written("jsonl") == [-3, True, 1.0, "=1+1", str(day), str(moment), ["a"]]
    assert written("csv") == ["-3", "true", "1,0", "'=1+1", str(day), str(moment), '["a"]']
    schema = pyarrow.parquet.read_schema(tmp_path / "out.parquet")
    assert [str(schema.field(name).type) for name in ("n_2", "share")] == ["int64", "double"]

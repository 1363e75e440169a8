"""Reading a schema, finding the nearest that can be enforced, and checking a text against the whole."""

import json
import socket

import llguidance
import pytest

from headrace.requests.constraints.lark import json_rule
from headrace.schemas.check import mismatch
from headrace.schemas.nearest import nearest_of_each
from rig.heavy import optional_strings
from rig.schemas import Pet, Side, holding, of_type

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
BYTES = llguidance.LLTokenizer("byte")


def matching(pattern):
    return STRING | {"pattern": pattern}


# A schema, the keywords that are only checked, and values that fit, the grammar bars, and only the check bars.
CASES = [
    (matching("^(?!-)[a-z-]+$"), [], ["a-"], ["-a", "A"], []),
    (matching(r"^(?=.*[A-Z])(?=.*\d).{3,}$"), [], ["a1B"], ["abC", "ab1", "A1"], []),
    (matching(r"^(?!.*\.\.)[a-z.]+$"), ["pattern"], ["a.b"], ["A"], ["a..b"]),
    (matching(r"^(a|b)-\1$"), ["pattern"], ["b-b"], ["c-c"], ["a-b"]),
    (matching(r"^[\w-.]\d[^]{x}\/$"), [], ["-1\n{x}/"], ["é1a{x}/", "a٣a{x}/"], []),
    (matching(r"^[]a&&]\ud83d\ude00\Z"), [], ["a😀"], ["b😀"], []),
    (STRING | {"format": "path", "x-note": 1, "uniqueItems": False, "maxLength": None}, [], ["?"], [1], []),
    (STRING | {"format": "date"}, [], ["2024-02-29"], ["soon"], []),
    (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, [], ["10:30"], ["10:30:00Z"], []),
    (STRING | {"nullable": True}, [], ["a", None], [1], []),
    (INTEGER | {"minimum": 0, "exclusiveMinimum": True}, [], [1], [0], []),
    ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [], [2.5], [-1], []),
    ({"items": [STRING, {"$ref": "#/items/0"}], "additionalItems": False}, [], [["a", "b"]], [["a", 1], [*"abc"]], []),
    ({"$id": "urn:a", "items": {"$ref": "#x"}, "$defs": {"a": INTEGER | {"$anchor": "x"}}}, [], [[1]], [["a"]], []),
    ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["uniqueItems"], [[2, 1]], [[1, 2, 1]], [[1, 1]]),
    ({"oneOf": [{"type": "number"}, INTEGER]}, ["oneOf"], [1.5], ["a"], [1]),
    ({"propertyNames": matching("^a"), "additionalProperties": INTEGER}, [], [{"ab": 1}], [{"b": 1}, {"a": ""}], []),
    (INTEGER | {"not": {"const": 3}, "x-guidance": {"lenient": True}}, ["not"], [2], ["a"], [3]),
    ({"properties": {"not": {"not": {}}, "format": INTEGER}}, [], [{"format": 1}], [{"not": 1}, {"format": ""}], []),
    (of_type(dict[Side, int]), [], [{"value": {"left": 1}}], [{"value": {"up": 1}}], []),
    (of_type(Pet), [], [{"value": {"kind": "cat"}}], [{"value": {"kind": "cow"}}], []),
    (holding(optional_strings(600)), ["properties"], [{"value": {}}], [{"value": 1}], []),
]


@pytest.mark.parametrize(("schema", "unenforced", "fitting", "barred", "missed"), CASES)
def test_the_grammar_comes_near_and_the_check_does_the_rest(schema, unenforced, fitting, barred, missed):
    [nearest] = nearest_of_each([schema])
    assert nearest.unenforced == unenforced

    def allowed(text):
        matcher = llguidance.LLMatcher(BYTES, f"start: {json_rule(nearest.schema)}", log_level=0)
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()

    texts = [json.dumps(it, ensure_ascii=False) for it in (*fitting, *missed, *barred)]
    assert [*filter(allowed, texts)] == texts[: len(fitting + missed)]
    assert [it for it in texts if not mismatch(schema, it)] == texts[: len(fitting)]


def test_a_mismatch_says_where_in_words():
    reason = mismatch(holding({"items": matching("^(?!-)")}), '{"value": ["a", "-"]}')
    assert reason == """at $.value[1], "-" does not meet the schema's pattern"""
    assert all("JSON" in mismatch({}, it) for it in ("", '{"a": 1', "NaN", "1e999", "[" * 10 + "}"))


def test_a_check_that_would_never_end_is_a_mismatch_and_harms_no_other():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    assert "could not be checked" in mismatch({"$ref": "#/$defs/d0", "$defs": doubling | {"d60": STRING}}, '""')
    assert mismatch(matching(r"^(a|aa)+(?=b)\1"), json.dumps("a" * 100))
    assert mismatch(STRING, '""') is None


def test_another_document_is_never_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text("true")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema"
        for schema in ({"$ref": url}, {"$ref": file.as_uri()}, {"$id": url, "$dynamicRef": "other"}):
            assert "never fetched" in mismatch(schema, "1")
        assert mismatch({"$schema": url}, "1") is None
        with pytest.raises(BlockingIOError):
            server.accept()

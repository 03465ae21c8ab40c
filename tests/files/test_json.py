import json
import math

import pytest

from replaydb._core.errors import InvalidInput

ROWS = [{"name": "béta", "n": 3, "obs": {"pos": [1.5, 2]}}, {"name": "007", "n": 4, "obs": {"pos": [0, -2]}}]
VALUES = {"name": ["béta", "007"], "n": [3, 4], "obs.pos": [[1.5, 2], [0, -2]]}
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)

SAVED_AS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.log": LINES,
    "cr.ndjson": LINES.replace("\n", "\r"),
    "blank.jsonl": LINES.replace("\n", "\r\n  \n"),
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "fenced.jsonl": f"```json\n// a comment\n{LINES}```",
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "western.jsonl": LINES.encode("cp1252"),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "wrapped.json": json.dumps({"seed": 1, "tags": ["a"], "trials": ROWS}),
}


@pytest.mark.parametrize("block", [3, 2**18], ids=["cut anywhere", "whole"])
@pytest.mark.parametrize("name", SAVED_AS)
def test_every_layout_gives_the_same_rows(read, monkeypatch, name, block):
    monkeypatch.setattr("replaydb._files.json.scanner._BLOCK", block)
    table = read(SAVED_AS[name], name)
    assert table.values == VALUES
    assert table.types == {"name": "text", "n": "int64", "obs.pos": ("float64", 2)}


def test_a_number_cut_by_the_buffer_is_read_whole(read, monkeypatch):
    monkeypatch.setattr("replaydb._files.json.scanner._BLOCK", 7)
    numbers = [n * 1234.5678e-9 for n in range(50)]
    assert read(json.dumps({"x": numbers}), "a.json").values == {"x": numbers}


def test_the_keys_of_an_object_of_objects_become_text(read):
    assert read('{"012": {"a": 1}, "120": {"a": 2}}', "a.json").values == {"key": ["012", "120"], "a": [1, 2]}
    assert read('{"x": {"key": 1}}', "a.json").values == {"key_2": ["x"], "key": [1]}


@pytest.mark.parametrize(
    ("items", "dtype", "values"),
    [
        ([1, None, 0.5], "float64", None),
        ([2**64 - 1, 0], "uint64", None),
        ([2**53 + 1, -1], "int64", None),
        ([10**30 + 1, 1], "text", [str(10**30 + 1), "1"]),
        ([2**53 + 1, 0.5], "text", [str(2**53 + 1), "0.5"]),
        (["2024-01-02T03:04:05Z", "", None, " a\0", "NaN", "12"], "text", None),
        ([math.inf, "-Infinity", "n/a", 1], "float64", [math.inf, -math.inf, None, 1]),
        ([1, "1", True], "text", ["1", '"1"', "true"]),
        ([[1, 2], None, [3, 4]], ("int64", 2), None),
        ([[[1, 2]], [], [[3, 4], [5, 6.5]]], ("float64", None, 2), None),
        ([[True], [False]], ("bool", 1), None),
        ([[2**64 - 1, 1]], ("uint64", 2), None),
        ([[1, "Infinity"]], ("float64", 2), [[1, math.inf]]),
        ([["a"], [[1], [2, 3]], [1, None]], "text", ['["a"]', "[[1], [2, 3]]", "[1, null]"]),
        ([{"a": 1}, 2], "text", ['{"a": 1}', "2"]),
    ],
)
def test_no_value_is_changed_by_its_type(read, items, dtype, values):
    table = read("\n".join(json.dumps({"x": item}) for item in items), "a.jsonl")
    assert (table.types["x"], table.values["x"]) == (dtype, values or items)


def test_numbers_in_quotes_stay_text_with_a_note(read):
    assert read('{"x": "0.5"}', "a.jsonl").notes == "column 'x' is text: line 1 has '0.5' in quotes"
    assert read('{"12": {"x": 1}}', "a.json").notes == ""


def test_a_key_first_seen_late_is_absent_before(read):
    table = read('{"Q": 1}\n' * 5000 + '{"q": {"a.b": 2}}', "a.jsonl")
    assert table.values == {"Q": [1] * 5000 + [None], "q.a.b": [None] * 5000 + [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ('[{"a": 1,}]', "line 1 .* comma"),
        ('{"a": 1}\n\n{"a": oops}\n', "line 3 is not valid JSON near .*oops"),
        ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "starts on line 2"),
        ('{"a": 1}\n{"a": "cut', "ends in the middle of the value on line 2"),
        ('[{"a": 1},\n', "ends in the middle"),
        ('[{"a": 1},\n 5]', "line 2 .* has 5, but a row must be an object"),
        ('[{"a": 1, "a": 2}]', "key 'a' twice"),
        ('[{"a": "\\ud800"}]', "line 1 .* half"),
        ('{"a": [1, 2], "b": [1]}', "'b' has 1 values but 'a' has 2"),
        ('{"lr": 0.1, "pos": [1, 2]}', "'lr': 0.1 on line 1.* --format jsonl"),
        ('{"columns": ["a"], "index": [0], "data": [[1]]}', "orient"),
        ('[{"a": ' + "[" * 100_000, "32 levels"),
        ("[" + '{"a":' * 40 + "1" + "}" * 40 + "]", "32 levels"),
        ('[{"a": ' + "9" * 5000 + "}]", "too many digits"),
        (json.dumps([{f"k{n}": n} for n in range(10_001)]), "10,000 columns"),
    ],
    ids=range(16),
)
def test_a_broken_or_ambiguous_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InvalidInput, match=f"a.json.*{message}"):
        read(content, "a.json")


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("replaydb._files.json.scanner.MAX_ROW_BYTES", 1000)
    with pytest.raises(InvalidInput, match="line 2 is larger than the limit"):
        read('{"a": 1}\n{"a": "' + "x" * 2000 + '"}', "a.jsonl")

"""The queries of docs/sql.md give the right answers on its store, and docs/sql-reference.md lists every column."""

import re
from contextlib import chdir

import numpy as np
import pytest

import replaydb
from replaydb._kernel.query import guard
from support import ROOT

PAGE = "\n".join((ROOT / "docs" / name).read_text("utf-8") for name in ("sql.md", "sql-reference.md"))
SECTIONS = dict(re.findall(r"^#{2,3} ([^\n]+)\n(.*?)(?=^#{2,3} |\Z)", PAGE, re.MULTILINE | re.DOTALL))
QUERIES = {title: found[1] for title, text in SECTIONS.items() if (found := re.search("```sql(.*?)```", text, re.S))}

# The leading columns of each row, worked out from the page's store.
ANSWERS = {
    "The best rows": [('{"depth":4,"lr":0.01}', 0.3), ('{"depth":4,"lr":0.001}', 0.4)],
    "Each improvement": [(1, 0.9), (2, 0.7), (4, 0.3)],
    "The effect of one parameter": [(2, 3, 2.2 / 3, 0.5), (4, 3, 1.4 / 3, 0.3)],
    "A grid of two parameters": [(0.001, 0.5, 0.4), (0.01, 0.8, 0.3), (0.1, 0.9, 0.7)],
    "Results that are no longer held": [('{"depth":4,"lr":0.1}', 0.7), ('{"depth":2,"lr":0.1}', 0.9)],
    "What went wrong": [('{"depth":2,"lr":10}', "failed", "diverged")],
    "Work by each worker": [(7, 6)],
    "Inside an array": [(0.7, 0.65)],
    "A learning curve": [(2, 2.0), (6, 3.0), (12, 4.0)],
    "Discounted returns": [(2, 1.5), (4, 1.875), (6, 1.96875)],
    "What eviction has taken": [("tuning", 2, 0.7, 0.9)],
}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    names = {}
    with chdir(tmp_path_factory.mktemp("cookbook")):
        exec(re.search("```python(.*?)```", PAGE, re.DOTALL)[1], names)
    with names["db"] as db:
        db.buffer("coded", embedding="vector").add({"vector": np.ones(8, np.float32)})
        yield db


@pytest.mark.parametrize("title", sorted(QUERIES.keys() | ANSWERS.keys()))
def test_the_query_gives_its_answer(db, title):
    rows = [tuple(row.values())[: len(ANSWERS[title][0])] for row in db.sql(QUERIES[title]).to_pylist()]
    assert rows == [pytest.approx(row) for row in ANSWERS[title]]


def documented(*titles):
    return dict(pair for title in titles for pair in re.findall(r"^\| `(\w+)` \| (\S+) \|", SECTIONS[title], re.M))


def columns(db, schema, view):
    query = "SELECT column_name, data_type, comment FROM duckdb_columns() WHERE schema_name = ? AND table_name = ?"
    return [tuple(row.values()) for row in db.sql(query, [schema, view]).to_pylist()]


def test_every_meta_view_and_column_is_listed_and_has_a_comment(db):
    views = db.sql("SELECT view_name, comment FROM duckdb_views() WHERE schema_name = 'meta'").to_pylist()
    assert {f"meta.{view['view_name']}" for view in views} == {title for title in SECTIONS if title.startswith("meta.")}
    for view in views:
        found = columns(db, "meta", name := view["view_name"])
        named = {} if name == "state" else {"collection": "VARCHAR"}
        assert {column: kind for column, kind, _ in found} == named | documented(f"meta.{name}")
        assert view["comment"] and all(comment for _, _, comment in found), name


@pytest.mark.parametrize(
    ("view", "sections", "fields"),
    [
        ("coded", [], {"vector"}),
        ("tuning", ["A search"], {"curve"}),
        ("walk", ["An episode set"], {"obs", "next_obs", "action", "reward"}),
    ],
)
def test_every_system_column_is_listed_and_has_a_comment(db, view, sections, fields):
    expected = documented("Every collection", *sections)
    if view != "coded":
        del expected["_code"]
    found = [row for row in columns(db, "main", view) if row[0] not in fields]
    assert {column: kind for column, kind, _ in found} == expected
    assert all(comment for _, _, comment in found)


def test_the_history_has_the_columns_that_the_page_lists(db):
    found = {name: kind.partition("(")[0] for name, kind, _ in columns(db, "history", "tuning")}
    assert found.items() >= (listed := documented("The history of a search")).items()
    assert found.keys() - listed.keys() == {*documented("A search"), "curve", "_id", "_bytes", "_priority"}


def test_fields_have_the_types_that_the_page_gives(db):
    field = replaydb.Field
    expected = {
        "half": (field("float16"), "FLOAT"),
        "byte": (field("uint8"), "UTINYINT"),
        "text": (str, "VARCHAR"),
        "raw": (bytes, "BLOB"),
        "matrix": (field("float32", (2, 3)), "FLOAT[6]"),
        "halves": (field("float16", (3,)), "FLOAT[]"),
        "ragged": (field("float32", (None,)), "FLOAT[]"),
        "long": (field("float32", (2049,)), "FLOAT[]"),
        "image": (field("uint8", (8193,)), "BLOB"),
        "packed": (field("float32", (4,), compress=True), "BLOB"),
        "nested": ({"x": field("bool")}, "STRUCT(x BOOLEAN)"),
    }
    db.buffer("typed", fields={name: declared for name, (declared, _) in expected.items()})
    found = {name: kind for name, kind, _ in columns(db, "main", "typed") if name in expected}
    assert found == {name: kind for name, (_, kind) in expected.items()}


def test_the_page_names_the_functions_that_the_guard_allows_and_bars():
    named = set(re.findall(r"`(\w+)`", SECTIONS["What a query may not do"]))
    assert named >= guard._TABLE_FUNCTIONS | guard._BARRED_FUNCTIONS


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_result_is_one_call_from_a_dataframe_that_can_be_joined(db, library):
    module, result = pytest.importorskip(library), db.sql("FROM tuning")
    frame = result.to_pandas() if library == "pandas" else module.from_arrow(result)
    joined = db.sql("SELECT count(*) AS n FROM tuning JOIN frame USING (_id, score)", tables={"frame": frame})
    assert joined.to_pylist() == [{"n": 4}]

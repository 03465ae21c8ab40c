"""The queries of docs/sql.md give the right answers on its store, and the page lists every column."""

import re
import shlex
from contextlib import ExitStack, chdir

import numpy as np
import pytest

import replaydb
from replaydb._kernel.query import guard
from replaydb._tools.cli import main
from support import ROOT

PAGE = (ROOT / "docs" / "sql.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^#{2,3} ([^\n]+)\n(.*?)(?=^#{2,3} |\Z)", PAGE, re.MULTILINE | re.DOTALL))
QUERIES = {title: found[1] for title, text in SECTIONS.items() if (found := re.search("```sql(.*?)```", text, re.S))}

# The leading columns of each row, worked out from the page's store.
ANSWERS = {
    "Each improvement": [(1, 0.9), (2, 0.7), (4, 0.3)],
    "The effect of one parameter": [(2, 3, 2.2 / 3, 0.5), (4, 3, 1.4 / 3, 0.3)],
    "A grid of two parameters": [(0.001, 0.5, 0.4), (0.01, 0.8, 0.3), (0.1, 0.9, 0.7)],
    "What went wrong": [('{"depth":2,"lr":10}', "failed", "diverged")],
    "Inside an array": [(0.7, 0.65)],
    "A learning curve": [(2, 2.0), (6, 3.0), (12, 4.0)],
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


def documented(view):
    """The columns in its row of the page's tables."""
    (row,) = [line for line in SECTIONS["Views"].splitlines() if line.startswith(f"| {view} |")]
    return set(re.findall(r"`(\w+)`", re.sub(r"\([^)]*\)", "", row.split("|")[3]))) - {"frame_stack"}


def columns(db, schema, view):
    query = "SELECT column_name, data_type, comment FROM duckdb_columns() WHERE schema_name = ? AND table_name = ?"
    return [tuple(row.values()) for row in db.sql(query, [schema, view]).to_pylist()]


def test_every_meta_view_and_column_is_listed_and_has_a_comment(db):
    views = db.sql("SELECT view_name, comment FROM duckdb_views() WHERE schema_name = 'meta'").to_pylist()
    assert {view["view_name"] for view in views} == set(re.findall(r"^\| `meta\.(\w+)`", PAGE, re.MULTILINE))
    for view in views:
        found = columns(db, "meta", name := view["view_name"])
        named = set() if name in ("state", "checkpoints") else {"collection"}
        assert {column for column, _, _ in found} == named | documented(f"`meta.{name}`")
        assert view["comment"] and all(comment for _, _, comment in found), name


@pytest.mark.parametrize(("view", "row"), [("coded", None), ("tuning", "A search"), ("walk", "An episode set")])
def test_every_system_column_is_listed_and_has_a_comment(db, view, row):
    expected = documented("Any collection but a study") - {"_group"}
    expected = expected - {"_code"} | documented(row) if row else expected
    found = {column: comment for column, _, comment in columns(db, "main", view) if column not in ("vector", "curve")}
    assert found.keys() == expected
    assert {column for column, comment in found.items() if not comment} <= {"obs", "next_obs", "action", "reward"}


def test_the_history_has_the_columns_that_the_page_lists(db):
    found = {name for name, _, _ in columns(db, "history", "tuning")}
    assert found == documented("`history.NAME`") | documented("A search") | {"curve", "_id", "_seq", "_time"}


def test_ten_seeds_are_compared_in_a_query_and_a_plot_and_start_an_eleventh(tmp_path):
    section, names = SECTIONS["Compare ten seeds, and start an eleventh"], {"np": np, "replaydb": replaydb}
    compare, start = re.findall("```python(.*?)```", section, re.DOTALL)
    with chdir(tmp_path), ExitStack() as still_running:
        exec(compare, names)
        for store in names["running"].values():
            still_running.enter_context(store)
        with pytest.raises(SystemExit, match="0"):
            main(shlex.split(re.search("```sh\nreplaydb (.*)", section)[1]))
        exec(start, names)
        assert names["seeds"].stats()["seed10"][0].evaluated == 8 * 30 + 2 * 12
    page = (tmp_path / "seeds.html").read_text()
    assert page.count('class="thin run"') == 10 and page.count("open now") == 2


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
    named = set(re.findall(r"`(\w+)`", SECTIONS["Queries"]))
    assert named >= guard._TABLE_FUNCTIONS | guard._BARRED_FUNCTIONS


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_result_is_one_call_from_a_dataframe_that_can_be_joined(db, library):
    module, result = pytest.importorskip(library), db.sql("FROM tuning")
    frame = result.to_pandas() if library == "pandas" else module.from_arrow(result)
    joined = db.sql("SELECT count(*) AS n FROM tuning JOIN frame USING (_id, score)", tables={"frame": frame})
    assert joined.to_pylist() == [{"n": 4}]

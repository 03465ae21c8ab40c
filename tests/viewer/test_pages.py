"""The viewer over HTTP: who may ask, and what it makes of awkward data."""

import base64
import html
import io
import re
import socket
from html.parser import HTMLParser
from urllib.parse import parse_qs, urlsplit

import numpy as np
import psutil
import pytest

import replaydb
from replaydb._tools.viewer import differences, images, runs
from support import run_cli, run_python

pytestmark = pytest.mark.xdist_group("viewer")

MARKUP = "<blink a='\">/../?&#%"
LONG = "The same long start. " * 20


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("viewer") / "odd.duckdb"
    with replaydb.open(path) as db:
        chat = [{"role": MARKUP, "content": MARKUP, MARKUP: [MARKUP]}]
        row = {MARKUP: {MARKUP: MARKUP}, "prompt": MARKUP, "step": 1, "reward": np.nan, "Q": 1, "q": np.zeros(40)}
        db.buffer(MARKUP, score="reward").extend({name: [value] * 2 for name, value in row.items() if name != MARKUP})
        db[MARKUP].add(row | {"chat": chat, "file": b"<svg/>", "tokens": np.arange(20_000), "reward": np.inf})
        search = db.search(f"search {MARKUP}", version=MARKUP)
        search.record({MARKUP: MARKUP}, 1.0, {"digest": MARKUP})
        search.record({MARKUP: f"{MARKUP}\n"}, 2.0, parents=[{MARKUP: MARKUP}])
        search.record(None, np.nan)
        with pytest.raises(KeyError):
            search.evaluate("fails", lambda action: {}[MARKUP])
        for version, score in ("old", 1.0), ("new", 100.0):
            db.search("versions", version=version).record("parent", score)
        db.search("versions", version="old").record("child", 2.0, parents=["parent"])
        db.episodes("walks").add_episode([{"a": MARKUP, "b": np.eye(20)}] * 3, [[0.5, 1.0]] * 2, [np.nan, 1.0])
        db.search("unused search"), db.episodes("unused set"), db.buffer("unused")
        db.state[MARKUP] = MARKUP
        db.checkpoint(MARKUP)
        numbers = rng.choice([np.nan, 0.1, 0.1, -np.inf, 7.3], 120).astype("float32")
        texts = rng.choice(np.array([None, "", "it's", LONG + "a", LONG + "b"]), 120).tolist()
        db.buffer("ties").extend({"number": numbers, "text": texts})
        turns = [{"role": "user", "content": "Shared question"}]
        answers = [[*turns, {"role": "assistant", "content": f"Réponse {n}"}] for n in range(40)]
        db.buffer("talk").add_group({"messages": answers, "reward": np.arange(40.0)})
    return path


@pytest.fixture(scope="module")
def viewer(viewing, store):
    with viewing(store) as viewer:
        yield viewer


def ids_in(page):
    return [int(number) for number in re.findall(r'<a class="row"[^>]*>(?:row )?(\d+)<', page)]


def turn(page, rel):
    return (re.findall(rf'href="([^"]*)" rel="{rel}"', page) or [None])[0]


def test_it_answers_only_on_loopback_with_its_token_and_only_reads(viewer):
    listening = [c.laddr.ip for c in psutil.Process(viewer.process.pid).net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    for link in ("/", "/?token=", "/?token=%C3%A9", f"/?token={viewer.token[:-1]}", "/sql.csv?q=FROM+ties"):
        assert viewer.ask(link).status == 403
    hosts = {"localhost:9": 200, "[::1]": 200, "example.com": 403, f"127.0.0.1.example.com:{viewer.port}": 403, "": 403}
    assert {host: viewer.ask(viewer.link("/sql"), "HEAD", Host=host).status for host in hosts} == hosts
    assert viewer.ask(viewer.link("/"), "POST").status == 405
    assert viewer.ask(viewer.link("/nothing")).status == 404
    assert "read-only" in viewer.error("/sql", q="DELETE FROM ties")
    assert viewer.ask(viewer.link("/sql.csv", q="FROM read_csv('x')")).status == 400


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.links = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.links += [value for name, value in attributes if name == "href"]


@pytest.mark.slow
def test_every_link_leads_to_a_page_on_which_stored_text_is_text(viewer, store):
    before, pending, seen, escaped = store.read_bytes(), [viewer.link("/")], set(), set()
    while pending:
        address = urlsplit(link := pending.pop())
        given = parse_qs(address.query)
        name = given.get("name", [""])[0]
        kind = address.path, name, *(given.get(key, [""])[0] * (MARKUP in name) for key in ("id", "digest"))
        if kind in seen or address.path == "/sql.csv" or name in ("ties", "talk", "versions"):
            continue
        seen.add(kind)
        tags = Tags(page := viewer.follow(html.escape(link)))
        assert 'role="alert"' not in page, (link, re.findall('role="alert">([^<]*)', page))
        assert not tags.names & {"blink", "script"}
        escaped |= {address.path} if "&lt;blink" in page else set()
        pending += tags.links
    assert escaped >= set("/ /collection /rows /row /results /result /attempts /episode /groups /group /sql".split())
    assert store.read_bytes() == before


@pytest.mark.parametrize(("sort", "order"), [("number", "up"), ("text", "up"), ("text", "down"), ("_id", "down")])
def test_pages_hold_each_row_once_in_both_directions(viewer, store, sort, order):
    way = {"up": "ASC", "down": "DESC"}[order]
    with replaydb.connect(store) as con:
        expected = con.sql(f"SELECT _id FROM ties ORDER BY {sort} {way}, _id {way}")[0].to_pylist()
    pages = [viewer.get("/rows", name="ties", sort=sort, order=order)]
    for rel in ("next", "prev"):
        while link := turn(pages[-1], rel):
            pages.append(viewer.follow(link))
    assert list(map(ids_in, pages)) == [expected[n : n + 50] for n in (0, 50, 100, 50, 0)]


def test_a_large_group_is_paged_and_its_shared_turns_are_shown_once(viewer):
    (group,) = ids_in(viewer.get("/groups", name="talk", find="RÉPONSE 3"))
    assert "No groups match" in viewer.get("/groups", name="talk", find="%")
    first = viewer.get("/group", name="talk", id=group)
    assert ids_in(first) + ids_in(viewer.follow(turn(first, "next"))) == list(range(group + 39, group - 1, -1))
    assert first.count("Shared question") == 1 and first.count("Réponse") == 32


@pytest.mark.parametrize(
    ("path", "given", "said"),
    [
        ("/rows", {"name": "ties", "where": "nmber > 1"}, '"number"'),
        ("/rows", {"name": "ties", "where": "text = ?"}, "parameter"),
        ("/rows", {"name": "ties", "sort": "x"}, "no column 'x'"),
        ("/rows", {"name": "gone"}, "no collection named 'gone'"),
        ("/rows", {"name": "ties", "run": "other"}, "no run named 'other'"),
        ("/row", {"name": "ties", "id": "1 OR true"}, "whole number"),
        ("/row", {"name": "ties", "id": 10**9}, "evicted"),
        ("/result", {"name": "ties", "id": 1}, "is a buffer"),
        ("/episode", {"name": "walks", "id": 10**9}, "no episode"),
        ("/group", {"name": "talk", "id": 10**9}, "not held"),
    ],
)
def test_a_mistake_is_named(viewer, path, given, said):
    assert said in viewer.error(path, **given)


def test_a_result_is_compared_with_its_parent_under_its_own_version(viewer):
    (child,) = ids_in(viewer.get("/results", name="versions", where="score = 2"))
    assert "The score went from 1 to 2." in viewer.get("/result", name="versions", id=child)


def test_sql_shows_values_of_any_type(viewer):
    values = (
        "{'a': [1, NULL]}, MAP {1: 'x'}, INTERVAL 1 DAY, 1.5, uuid(), now(), 'x'::BLOB, [1, NULL], [[1]], 2::HUGEINT"
    )
    assert "1 row<" in viewer.get("/sql", q=f"SELECT {values}, 'infinity'::DATE, []::INT[] -- all")
    assert viewer.error("/sql", q="EXPLAIN FROM ties") == ""


def test_an_endless_page_says_that_it_is_still_working_and_the_command_still_ends_cleanly(viewing, store):
    with viewing(store) as viewer:
        response = viewer.ask(viewer.link("/sql", q="SELECT sum(hash(i)) FROM range(10_000_000_000_000) t(i)"))
        sent = b""
        while b'id="views"' not in sent:
            sent += response.read1()
        assert viewer.error("/rows", name="ties") == ""
        assert b"Still working" in sent and b'id="result"' not in sent


def test_looking_does_not_count_as_use_and_a_closed_store_is_not_read_again(viewing, tmp_path):
    with replaydb.open(path := tmp_path / "run.duckdb") as db:
        first, second = db.buffer("b", capacity=2, evict="lru").extend({"x": [1, 2]})
    with viewing(path, "--token-file", tmp_path / "token", paced=False) as viewer:
        assert viewer.token == (tmp_path / "token").read_text().strip()
        state = re.search('data-state="([^"]*)"', viewer.get("/"))[1]
        assert viewer.ask(viewer.link("/"), Follow=state).status == 204
        with replaydb.open(path) as db:
            assert viewer.error("/row", name="b", id=first) == ""
            third = db["b"].add({"x": 3})
            assert db["b"].ids().tolist() == [second, third]
        assert b'id="totals" data-seconds' in viewer.ask(viewer.link("/"), Follow=state).read()


def test_a_page_of_a_live_run_shows_at_once_what_has_come_and_gone(viewing, tmp_path):
    with replaydb.open(path := tmp_path / "run.duckdb") as db, viewing(path) as viewer:

        def rows():
            db.flush()
            return viewer.get("/rows", name="b", now=1)

        assert "no collection named" in rows()
        db.buffer("b").add({"x": 1})
        assert len(ids_in(rows())) == 1
        db["b"].add({"x": 2, "note": "a new field"})
        assert "a new field" in rows()
        db["b"].add_group({"x": [3, 4]})
        assert ">_group<" in rows()
        db.drop("b")
        assert "no collection named" in rows()
        db.episodes("b").add_episode([0, 1], [0], [1.0])
        assert ">next_obs<" in rows()

        pages = []
        db.search("s").evaluate("a slow action", lambda _: pages.append(viewer.get("/", now=1)) or 1.0)
        assert "Running now" in pages[0] and "a slow action" in pages[0]


def test_work_on_a_live_run_is_held_to_its_share_of_the_time(monkeypatch):
    now = 0.0
    monkeypatch.setattr(runs, "monotonic", lambda: now)
    pace = runs.Throttle()
    for _ in range(1000):
        now += pace.wait(following=False)
        with pace.charging():
            now += 0.3
    assert 0.02 < 300 / now < 0.03
    now += pace.wait(following=True)
    with pace.charging():
        now += 0.3
    assert pace.wait(following=False) == 0 < pace.wait(following=True)


def test_the_command_names_what_is_wrong(viewing, store, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in run_cli("ui", store, "--port", taken.getsockname()[1]).stderr
    assert run_cli("ui", tmp_path / "missing.duckdb").stderr.startswith("Error:") and not list(tmp_path.iterdir())
    code = """
        sys.modules["waitress"] = None
        sys.stderr = sys.stdout
        import contextlib, replaydb._tools.cli as cli
        with contextlib.suppress(SystemExit):
            cli.main(["ui", sys.argv[1]])
    """
    assert "replaydb[ui]" in run_python(code, store)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((9, 12), lambda a: a),
        ((9, 12, 3), lambda a: a),
        ((3, 9, 12), lambda a: a.transpose(1, 2, 0)),
        ((4, 9, 12), np.hstack),
        ((9, 12, 4), lambda a: np.hstack(a.transpose(2, 0, 1))),
        ((2, 9, 12, 3), np.hstack),
        ((2, 500), None),
    ],
)
def test_each_usual_layout_of_an_image_is_shown_exactly(shape, expected):
    array = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    if (picture := images.of_array(array, 1024)) and expected:
        png = base64.b64decode(picture.address.partition(",")[2])
        assert np.array_equal(pytest.importorskip("PIL.Image").open(io.BytesIO(png)), expected(array))
        assert images.of_file(png).address == picture.address
    assert bool(picture) == bool(expected)


def test_a_difference_names_only_what_changed():
    program = [f"line {n}" for n in range(100_000)]
    old = {"a": {"lr": 1, "same": 2}, "gone": [], "text": "be very brief", "code": "\n".join(program)}
    program[50] = "new"
    new = {"a": {"lr": 1.0, "same": 2}, "text": "be quite brief", "code": "\n".join(program)}
    found = {change.path: change.spans for change in differences.changes(old, new)}
    assert [span for span in found.pop("code") if span[0] != "same"] == [
        ("gap", "47 lines are the same"),
        ("del", "line 50"),
        ("ins", "new"),
        ("gap", "99,946 lines are the same"),
    ]
    assert found == {
        "a.lr": [("del", "1"), ("same", " → "), ("ins", "1.0")],
        "gone": [("del", "[]")],
        "text": [("same", "be "), ("del", "very"), ("ins", "quite"), ("same", " brief")],
    }

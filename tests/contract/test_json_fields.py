"""Fields that hold JSON."""

import json
import math

import numpy as np
import pytest

import replaydb

CHAT = [{"role": "user", "content": "Grüße \0 ' \""}, {"role": "tool", "args": {"z": None, "a": {}, "n": 2**70}}]


@pytest.mark.also_on("ray")
def test_json_is_learned_and_comes_back_as_it_went_in(site):
    buf = site.db.buffer("b")
    buf.add({"messages": CHAT, "calls": []})
    buf.add({"messages": {"k": None}, "calls": [[1], [2, np.float32(0.5)]], "x": 1})
    ids = buf.extend({"calls": [["a"], None], "info": [{"a": 1}, {}]})
    buf.update(ids[1], {"info": {"b": [True]}})
    buf = site.reopen()["b"]
    assert list(buf) == [
        {"messages": CHAT, "calls": []},
        {"messages": {"k": None}, "calls": [[1], [2, 0.5]], "x": 1},
        {"calls": ["a"], "info": {"a": 1}},
        {"info": {"b": [True]}},
    ]
    assert list(buf.to_dict()["messages"][0][1]["args"]) == ["z", "a", "n"]
    assert buf.fields["messages"] == replaydb.Field("json") and buf.get(ids)["messages"].tolist() == [None, None]
    assert len(buf.sample(5, where="(messages ->> '$[0].role') = 'user'")) == 5
    assert site.db.sql("SELECT DISTINCT typeof(info) AS t FROM b").to_pylist() == [{"t": "JSON"}]


def test_a_declared_json_field_takes_any_value_and_counts_its_bytes(db):
    buf = db.buffer("b", fields={"v": "json", "small": replaydb.Field("json", compress=True)})
    values = [{"a": {"b": 1}}, "é", 1.5, False, [1, 2]]
    for value in values:
        buf.add({"v": value})
    assert [row["v"] for row in buf] == values
    spelled = [json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode() for value in values]
    assert buf.stats().bytes == sum(32 + len(text) for text in spelled)
    assert buf.get([buf.add({"small": CHAT * 99})])["small"][0] == CHAT * 99 and buf.stats().bytes < 500


def test_what_json_would_change_is_refused(db):
    buf, loop = db.buffer("b", fields={"v": "json"}), []
    loop.append(loop)
    for value in ([math.nan], {1: 2}, [b"x"], {"a": {1}}, ["\ud800"], loop, [10**5000]):
        with pytest.raises(replaydb.InvalidInput, match="'v'"):
            buf.add({"v": value})
    assert len(buf) == 0


def test_searches_and_episodes_hold_json_too(db):
    search = db.search("s", fields={"trace": "json"})
    search.evaluate(1, lambda _: replaydb.Result(1.0, {"trace": {"a": None}}))
    assert search.top_k(1)["trace"][0] == {"a": None}
    eps = db.episodes("e")
    eps.add_episode([["a"], ["b"], ["c"]], [0, 1], [0, 0], fields={"calls": [{"f": 1}, ["g"]]})
    runs = eps.sequences(1, 3, pad=True, where="step = 0", every_step=False)
    assert runs["calls"].tolist() == [[{"f": 1}, ["g"], None]] and runs["next_obs"].tolist() == [[["b"], ["c"], None]]

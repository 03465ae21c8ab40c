"""What a notebook shows."""

from xml.etree import ElementTree

import numpy as np

import replaydb

HOSTILE = "<script>$x$</script>"


def tables(value):
    """Each as its rows of text. The markup must be well formed."""
    page = ElementTree.fromstring(f"<div>{value._repr_html_()}</div>")
    assert page.find(".//script") is None
    return [[["".join(cell.itertext()) for cell in row] for row in table.iter("tr")] for table in page]


def test_batches_totals_and_handles_show_their_values(path):
    with replaydb.open(path, in_process=True) as db:
        buffer = db.buffer("b", score="s", capacity=100)
        ids = buffer.extend({"s": np.arange(50) / 2, "obs": {"image": np.ones((50, 9, 9), np.uint8)}})
        last = buffer.add({"s": 99.0, HOSTILE: HOSTILE, "n": 3})
        db.state["step"] = 7
        recency = db.sql("SELECT _recency FROM b")
        assert tables(buffer)[2][1][:2] == [str(last), "99"] and db.sql("SELECT _recency FROM b") == recency
        ((names, first, second),) = tables(buffer.get([ids[1], last]))
        assert dict(zip(names, first, strict=True)).items() >= {"s": "0.5", "n": "", HOSTILE: ""}.items()
        assert "[1, 1, 1, 1, 1, 1, …] uint8[9, 9]" in first and second[names.index(HOSTILE)] == HOSTILE
        assert len(tables(buffer.sample(30, prioritized=True))[0]) == 11 and tables(buffer.get([])) == [[[]]]
        assert ["capacity", "100"] in tables(buffer.stats())[0] and tables(db.state)[0][1] == ["step", "7"]
        db.search("s").record({"lr": 0.1}, 2.0)
        db.episodes("e").add_episode([0.0, 1.0], [0], [5.0])
        assert '{"lr":0.1}' in tables(db["s"])[2][1] and "5" in tables(db["e"])[2][1]
        assert tables(replaydb.connect([db]))[0][1][:2] == ["run", "b"] and len(tables(db.search("empty"))) == 2
    assert db._repr_html_() is None and buffer._repr_html_() is None

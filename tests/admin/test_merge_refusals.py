"""A merge counts nothing twice, and picks between scores only as it is told."""

import math
import shutil

import numpy as np
import pytest

import replaydb
from frozen import format_0001, format_0002


def opened(path):
    return replaydb.open(path, in_process=True)


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    for name, scores, curve in (("a", [0.75, 5, 1], [1, 2]), ("b", [0.25, math.nan, 1], [0.5])):
        with opened(folder / name) as db:
            fields = {"by": [name] * 3, "curve": [curve] * 3}
            db.search("s", budget="1MB").record_many(["x", "fails", "agreed"], scores, fields)
    return folder


def test_scores_that_conflict_are_refused(rivals, tmp_path):
    with pytest.raises(replaydb.InvalidInput, match=r"2 of the actions of 's'.* in .*a but .* in .*b\..*--conflicts"):
        replaydb.merge(tmp_path / "out", [rivals / "a", rivals / "b"])
    with pytest.raises(replaydb.InvalidInput, match="conflicts"):
        replaydb.merge(tmp_path / "out", [rivals / "a", rivals / "b"], conflicts="lastest")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rule", "scores", "by"), [("latest", [0.25, math.nan], "b"), ("first", [0.75, 5], "a"), ("mean", [0.5, 5], "b")]
)
def test_a_rule_settles_them_for_good(rivals, tmp_path, rule, scores, by):
    replaydb.merge(out := tmp_path / "out", [rivals / "a", rivals / "b"], conflicts=rule)
    if rule == "first":  # the loser is known to have lost
        replaydb.merge(out := tmp_path / "again", [tmp_path / "out", rivals / "b"])
    with opened(out) as db:
        found = [db["s"].lookup(action) for action in ("x", "fails")]
        assert [result.score for result in found] == pytest.approx(scores, nan_ok=True)
        assert (found[0].fields["by"], len(found[0].fields["curve"])) == (by, 2 if by == "a" else 1)
        assert db.check() == []


def add_rows(db):
    db.buffer("b", capacity=4).extend({"x": [1, 2, 3]})


def add_episode(db):
    db.episodes("e").add_episode(np.zeros(3), [0, 1], [1.0, 1.0])


def add_result(db):
    db.search("s").record(db.search("s").stats().evaluated, 1)


@pytest.mark.parametrize("add", [add_rows, add_episode, add_result])
def test_a_copy_is_refused_although_the_store_has_gone_on(tmp_path, add):
    with opened(store := tmp_path / "store") as db:
        add(db)
    shutil.copy(store, tmp_path / "copy")
    with opened(store) as db:
        add(db)
    with pytest.raises(replaydb.InvalidInput, match="come from one store"):
        replaydb.merge(tmp_path / "out", [tmp_path / "copy", store])


def test_a_backup_is_refused_although_it_shares_no_row_any_more(tmp_path):
    with opened(store := tmp_path / "store") as db:
        add_rows(db)
        db.backup(tmp_path / "backup")
        db["b"].clear()
    with pytest.raises(replaydb.InvalidInput, match="come from one store"):
        replaydb.merge(tmp_path / "out", [store, tmp_path / "backup"])


def test_copies_of_an_empty_template_merge_but_not_again_with_their_result(tmp_path):
    with opened(a := tmp_path / "a") as db:
        db.buffer("b", capacity=4)
    b = shutil.copy(a, tmp_path / "b")
    for path in (a, b):
        with opened(path) as db:
            add_rows(db)
    assert [stats.rows for stats in replaydb.merge(tmp_path / "out", [a, b])] == [6]
    with pytest.raises(replaydb.InvalidInput, match="'b' would count twice"):
        replaydb.merge(tmp_path / "again", [tmp_path / "out", b])


@pytest.mark.slow
def test_copies_that_earlier_releases_wrote_are_refused(tmp_path):
    first = format_0001.copy_to(tmp_path)
    second = [format_0002.copy_to(tmp_path, name) for name in ("closed", "killed")]
    for pair in ([first, shutil.copy(first, tmp_path / "copy")], second):
        with pytest.raises(replaydb.InvalidInput, match="come from one store"):
            replaydb.merge(tmp_path / "out", pair)


@pytest.mark.parametrize("kept", ["keep_best", "pinned rows"])
def test_rows_that_are_kept_singly_do_not_join_groups(tmp_path, kept):
    with opened(tmp_path / "groups") as db:
        db.buffer("b", score="x").add_group({"x": [1.0, 2.0]})
    with opened(tmp_path / "singles") as db:
        row_id = db.buffer("b", score="x", keep_best=int(kept == "keep_best")).add({"x": 3.0})
        if kept == "pinned rows":
            db["b"].pin([row_id])
        with pytest.raises(replaydb.InvalidInput, match=f"{kept} in .*singles, and groups"):
            db.import_file(tmp_path / "groups", "b")
    with pytest.raises(replaydb.InvalidInput, match=f"{kept} in .*singles, and groups"):
        replaydb.merge(tmp_path / "out", [tmp_path / "singles", tmp_path / "groups"])

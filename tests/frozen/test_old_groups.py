"""A buffer of groups that an earlier release left with its default, "lru", now holds its writers back."""

import duckdb
import pytest

import replaydb
from frozen import format_0002


@pytest.mark.parametrize(("stored", "now"), [("lru", "none"), ("fifo", "fifo")])
def test_groups_stored_under_the_old_default_are_no_longer_evicted(tmp_path, stored, now):
    with duckdb.connect(path := format_0002.copy_to(tmp_path, "closed")) as stock:
        change = "settings = json_merge_patch(settings, json_object('evict', ?))"
        stock.execute(f"UPDATE _replaydb.collections SET {change} WHERE name = 'rollouts'", [stored])
    with replaydb.open(path, in_process=True) as db:
        policies = db.sql(
            "SELECT evict FROM meta.collections WHERE collection IN ('chats', 'rollouts') ORDER BY collection"
        )
        assert policies["evict"].to_pylist() == ["lru", now]

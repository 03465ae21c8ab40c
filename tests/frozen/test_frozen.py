"""The two promises: programs keep working, and files keep opening."""

import pytest

import replaydb
from frozen import format_0001, format_0002, format_0003, killed_0001, surface
from support import contents


@pytest.mark.parametrize(
    ("module", "needs"),
    [pytest.param(*pair, marks=[pytest.mark.slow] if pair[1] else []) for pair in surface.MODULES.items()],
)
def test_public_names_and_signatures_are_as_pinned(module, needs):
    pytest.importorskip(needs or "numpy")
    assert list(surface.of_module(module)) == surface.pinned(module)


def test_commands_are_as_pinned():
    assert list(surface.of_commands()) == surface.pinned("command")


def test_sql_columns_are_as_pinned(tmp_path):
    assert surface.of_sql(tmp_path) == surface.pinned("sql")


@pytest.mark.parametrize("release", surface.RELEASES, ids=lambda release: release.stem)
def test_nothing_that_a_release_promised_is_lost_without_an_upgrade_step(release):
    lost = surface.lost(release.read_text().splitlines(), surface.LIST.read_text().splitlines())
    assert [line for line in lost if line.partition("(")[0] not in surface.CHANGED] == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("m:f(a=None, b=1, *, c=2, d=3)", True),
        ("m:f(a, b=1, *, d=3, c=2)", True),
        ("m:f(a, b=1, d=3, *, c=2)", False),
        ("m:f(b, a=1, *, c=2)", False),
        ("m:f(a, b=2, *, c=2)", False),
        ("m:f(a, *, b=1, c=2)", False),
        ("m:f(a, b=1, *, c=2, d)", False),
        ("m:f(a, b=1)", False),
        ("m:g(a, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_gain_only_defaults_and_keyword_options(now, is_kept):
    assert (surface.lost(["m:f(a, b=1, *, c=2)"], [now]) == []) == is_kept


def test_a_store_of_the_first_format_reads_the_same_and_takes_more(tmp_path):
    with replaydb.open(format_0001.copy_to(tmp_path)) as db:
        format_0001.verify(db)
        format_0001.write_more(db)


def test_a_killed_store_of_the_first_format_opens_whole(tmp_path):
    path = killed_0001.copy_to(tmp_path)
    before = contents(tmp_path)
    assert sorted(before) == [f"{path.name}{suffix}" for suffix in ("", ".claims", ".wal")]
    with replaydb.open(path, readonly=True, in_process=True) as db:
        killed_0001.verify(db)
    assert contents(tmp_path) == before
    with replaydb.open(path, in_process=True) as db:
        killed_0001.verify(db)
        killed_0001.verify_claim_was_lost(db)
    assert list(contents(tmp_path)) == [path.name]


@pytest.mark.slow
@pytest.mark.parametrize("stores", [format_0002, format_0003], ids=["0002", "0003"])
@pytest.mark.parametrize("name", ["closed", "killed"])
def test_a_store_of_a_later_format_reads_the_same_and_takes_more(tmp_path, stores, name):
    path = stores.copy_to(tmp_path, name)
    before = contents(tmp_path)
    assert (f"{path.name}.commits" in before) == (name == "killed")
    with replaydb.open(path, readonly=True, in_process=True) as db:
        stores.verify(db)
    assert contents(tmp_path) == before
    with replaydb.open(path, in_process=True) as db:
        stores.verify(db)
        stores.write_more(db)
    assert list(contents(tmp_path)) == [path.name]

"""One suite for every kind of connection. Each test ends with a recount of the store.

A test runs once, through an owner. It is marked `also_on` for each other kind that could change its outcome:

- in_process has no wire and no second process, so it can change who shares memory, who waits, and how a handle ends;
- tcp has no mapped cache and cannot watch a client's process, so it can change draws, waits, holds and access;
- ray divides each request among shards and joins the answers, so it can change whatever reads or writes across rows.
  Where shards differ by design, as docs/processes.md lists, tests/connection/shards tests what holds instead.
"""

import pytest

from contract.sites import SITES
from support import check_and_empty


def applies(item):
    if item.path.parent.name != "contract":
        return True
    only, also = map(item.get_closest_marker, ("only_on", "also_on"))
    return item.callspec.params["kind"] in (only.args if only else ("owner", *(also.args if also else ())))


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)


@pytest.fixture(scope="package", params=list(SITES))
def kind(request):
    return request.param


class Site:
    """Keeps one store open between tests, since opening costs more than most of them do."""

    def __init__(self, opener):
        self.open = opener
        self.db = opener()

    def reopen(self, **options):
        self.db.close()
        self.db = self.open(**options)
        return self.db


@pytest.fixture(scope="package")
def shared_site(kind, tmp_path_factory):
    with SITES[kind](tmp_path_factory.mktemp(kind)) as opener:
        site = Site(opener)
        yield site
        site.db.close()


@pytest.fixture
def site(shared_site):
    """`site.db` is an empty store, and `site.reopen()` closes it and opens it again."""
    yield shared_site
    db = shared_site.db
    if db._connection.address.readonly:
        db = shared_site.reopen()
    check_and_empty(db)


@pytest.fixture
def db(site):
    return site.db

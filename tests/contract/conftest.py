"""One suite for every kind of connection. Each test ends with a recount of the store."""

import pytest

from contract.sites import EXCLUSIONS, SITES
from support import check_and_empty


def applies(item):
    only = item.get_closest_marker("only_on")
    return only is None or item.callspec.params["kind"] in only.args


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)
    for item in items:
        kind = getattr(getattr(item, "callspec", None), "params", {}).get("kind")
        if reason := EXCLUSIONS.get(kind, {}).get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=f"{kind}: {reason}"))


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

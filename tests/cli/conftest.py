"""The command line, called in this process, on a store that the tests share."""

import itertools
import json
from dataclasses import dataclass

import pytest

import replaydb
from replaydb._tools.cli import main

_numbers = itertools.count()


@dataclass
class Ran:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("cli") / "run.duckdb"


@pytest.fixture(scope="module")
def db(store):
    """Held open, so that each command finds a running owner."""
    with replaydb.open(store) as db:
        yield db
        assert db.check() == []


@pytest.fixture
def name(db):
    return f"c{next(_numbers)}"

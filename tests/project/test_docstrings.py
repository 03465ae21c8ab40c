"""`help()` is enough: every public name has a docstring that names its arguments, and whose examples are right."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import replaydb
from frozen.surface import MODULES, NOT_BUILT_BY_USERS
from support import check_and_empty


def is_ours(value):
    return value.__module__.startswith("replaydb")


def public(module):
    """Each name, its docstring and its arguments, less what other libraries' base classes document."""
    yield module.__name__, module.__doc__, []
    for export in module.__all__:
        value = getattr(module, export)
        if not callable(value):  # a constant, which cannot have a docstring
            continue
        if not isinstance(value, type):
            yield export, value.__doc__, inspect.signature(value).parameters
        elif issubclass(value, Exception):
            yield export, value.__doc__, []
        else:
            yield from of_class(value)


def of_class(cls):
    foreign = [base for base in cls.__mro__[:-1] if not is_ours(base)]
    own = (
        []
        if cls.__name__ in NOT_BUILT_BY_USERS or not inspect.isfunction(cls.__init__)
        else inspect.signature(cls.__init__).parameters.keys() - {"self"}
    )
    inherited = {name for base in foreign for name in inspect.signature(base.__init__).parameters}
    yield cls.__name__, cls.__doc__, [name for name in own if name not in inherited]
    for name, member in inspect.getmembers(
        cls, lambda member: inspect.isroutine(member) or isinstance(member, property)
    ):
        function = getattr(member, "fget", member)
        if (
            name.startswith("_")
            or not inspect.isfunction(getattr(function, "__func__", function))
            or not is_ours(function)
        ):
            continue
        if not any(hasattr(base, name) for base in foreign):
            yield f"{cls.__name__}.{name}", member.__doc__, inspect.signature(function).parameters.keys() - {"self"}
        elif member.__doc__:
            yield f"{cls.__name__}.{name}", member.__doc__, []


@pytest.fixture(params=MODULES)
def module(request):
    pytest.importorskip(MODULES[request.param] or "pandas")
    return importlib.import_module(request.param)


def test_every_name_has_a_docstring_that_names_its_arguments(module):
    assert [name for name, text, _ in public(module) if not text] == []
    prose = [(name, re.sub(r"(>>>|\.\.\.) .*", "", text), arguments) for name, text, arguments in public(module)]
    assert [(name, a) for name, text, arguments in prose for a in arguments if not re.search(rf"\b{a}\b", text)] == []


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("docstrings") / "store.duckdb", in_process=True) as db:
        yield db


@pytest.mark.slow
def test_the_examples_are_right(module, db, tmp_path, monkeypatch):
    runner, report = doctest.DocTestRunner(verbose=False), []
    for text, name in {text: name for name, text, _ in public(module) if ">>>" in text}.items():
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        names = {"db": db, "np": np, "replaydb": replaydb}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0), out=report.append)
        check_and_empty(db)
    assert not report, "".join(report)

"""The recipes of docs/searches.md: parent rules follow their formulas, and optimizers outlast kills."""

import re

import numpy as np
import pytest

import replaydb
from project.test_scripts import killed_after, run
from support import ROOT

RULES = dict(re.findall(r'^(\w+) = """(.*?)"""', (ROOT / "docs" / "searches.md").read_text(), re.DOTALL | re.MULTILINE))
SCORES, CELLS, CHILDREN = np.array([1.0, 2, 2.1, 2.2, 5]), [0, 0, 1, 1, 1], np.array([0, 0, 2, 0, 1])


def test_the_parent_rules_follow_their_formulas(tmp_path):
    deviation = np.median(np.abs(SCORES - np.median(SCORES)))
    shinka = 1 / (1 + np.exp(-10 * (SCORES - np.median(SCORES)) / deviation)) / (1 + CHILDREN)
    open_evolve = 0.2 / 5 + 0.7 * np.array([0, 1, 0, 0, 1]) / 2 + 0.1 * SCORES / SCORES.sum()
    with replaydb.open(tmp_path / "store.duckdb", in_process=True) as db:
        search = db.search("s")
        search.record_many(range(5), SCORES, {"island": [0] * 5, "cell": CELLS})
        search.record_many([5, 6], [9, 9], {"island": [1, 1], "cell": [0, 7]}, parents=[[2], [2, 4]])
        for name, weights in {"SHINKA": shinka, "OPEN_EVOLVE": open_evolve}.items():
            batch = search.sample(9, weight=RULES[name], where="island = 0", replace=False)
            assert batch.probabilities[batch["action"].argsort()] == pytest.approx(weights / weights.sum())


@pytest.mark.parametrize(
    ("library", "options", "moments"),
    [
        ("cmaes", ["examples/cma_es.py", "--generations", 40], [f"paying for 16 in generation {n}" for n in (7, 25)]),
        ("gepa", ["examples/gepa_prompts.py"], ["paying for a reflection on 'Spell. Know", "paying for title(elm)"]),
    ],
)  # fmt: skip
def test_an_optimizer_that_is_killed_ends_as_an_unbroken_one_does(tmp_path, library, options, moments):
    pytest.importorskip(library)
    unbroken, store = run(*options, "--seconds", 0, "--path", tmp_path / "whole.duckdb"), tmp_path / "killed.duckdb"
    parts = [killed_after(line, store, *options, "--seconds", 0.03, "--path", store) for line in moments]
    parts.append(run(*options, "--seconds", 0, "--path", store))
    assert parts[-1].splitlines()[-1] == unbroken.splitlines()[-1] and unbroken.splitlines()[-1].startswith("best")
    assert all(part.splitlines()[-1].startswith(line) for part, line in zip(parts, moments, strict=False))
    # Only what was under way at a kill, which is the last that each part printed, is paid for again.
    finished = [line for part in parts for line in part.splitlines()[:-1] if line.startswith("paying")]
    assert finished and len(set(finished)) == len(finished) and set(finished) <= set(unbroken.splitlines())

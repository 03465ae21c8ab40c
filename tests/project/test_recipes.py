"""docs/selection.md: its parent rules give the probabilities that their formulas do."""

import re

import numpy as np
import pytest

import replaydb
from support import ROOT

RULES = dict(
    re.findall(r'^(\w+) = """(.*?)"""', (ROOT / "docs" / "selection.md").read_text(), re.DOTALL | re.MULTILINE)
)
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

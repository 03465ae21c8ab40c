import shutil

import pytest

import replaydb


@pytest.fixture(scope="session")
def seeds_made(tmp_path_factory, template):
    """Three closed runs. The score of seed s at depth d is d + s / 10, and the last has a parameter of its own."""
    folder = tmp_path_factory.mktemp("seeds")
    for seed in range(3):
        with replaydb.open(shutil.copy(template, folder / f"seed{seed}.duckdb"), in_process=True) as db:
            tuning = db.search("tuning", goal="min", capacity=3, keep_best=1)
            for depth in range(1, 6):
                tuning.record({"depth": depth} | ({"opt": "adam"} if seed == 2 else {}), depth + seed / 10)
            tuning.claim({"depth": 9}).fail(f"out of memory: {seed + 2} GB")
            db.buffer("steps").extend({"reward": [0.1, 0.2, 1.0 + seed], "step": [0, 1, 2]})
    return folder


@pytest.fixture
def seeds(seeds_made, tmp_path):
    return shutil.copytree(seeds_made, tmp_path / "seeds")

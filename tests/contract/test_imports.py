"""What an import promises on every kind of connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.mark.parametrize("again", [False, True])
def test_of_imports_at_the_same_moment_one_goes_in(db, tmp_path, again):
    (path := tmp_path / "rows.csv").write_text("x\n1\n2\n3\n4\n")
    all_have_read = threading.Barrier(3, timeout=60)

    def load(_):
        met = []

        def meet(done, total):
            if done == total and not met:
                met.append(all_have_read.wait())

        return db.import_file(path, "b", again=again, progress=meet).already

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(load, range(3))) == (0 if again else 2)
    assert db.sql("SELECT sum(x) AS total FROM b")["total"][0].as_py() == (30 if again else 10)

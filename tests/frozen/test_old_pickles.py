import subprocess
import sys

import pytest

import replaydb
from frozen import old_pickles


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_what_an_earlier_release_pickled_loads_and_works(db, tmp_path, version):
    if version != "0.1.0":
        pytest.importorskip("optuna")
    old_pickles.fill(db)
    saved = old_pickles.load(version, tmp_path)
    assert list(saved["store"]) == ["rows", "tuning", "walks"] and saved["state"]["step"] == 3
    assert saved["rows"].to_dict()["x"].tolist() == [1, 2] and saved["tuning"].lookup("a").score == 0.5
    saved["writer"].reset([0.0])
    saved["writer"].step(0, 1.0, [1.0], True, False)
    assert len(saved["walks"]) == 1
    assert saved["field"] == replaydb.Field("float32", (2,))
    assert (saved["result"].score, saved["stats"].rows, len(saved["batch"]["x"])) == (0.5, 2, 3)
    if version != "0.1.0":
        assert saved["storage"].get_all_studies() == []


def test_a_pickle_finds_an_old_name_before_the_package_has_been_imported():
    code = "import pickle; print(pickle.loads(b'creplaydb._handles.buffer.handle\\nBuffer\\n.').__name__)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "Buffer\n"

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.parametrize("options", [["--kills", "10"], ["--kills", "5", "--tcp"]], ids=["local", "tcp"])
def test_random_kills_lose_double_and_undo_nothing(options):
    command = [sys.executable, ROOT / "scripts" / "torture.py", *options, "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["0 problems"]), done.stdout + done.stderr


def test_the_checker_accepts_just_what_one_order_explains(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from ordeals.sharing import UNBORN, Call, unexplained

    def is_explained(*calls):
        return unexplained([Call("add", 0, 0, 1), *calls], UNBORN) is None

    def read(at, value):
        return Call("read", None, at, at + 1, value)

    first, cut_short = Call("update", 1, 2, 3, 1), Call("update", 1, 2)
    assert is_explained(first, read(4, 1), Call("update", 3, 6, 7, 1), read(8, 3))
    assert not is_explained(first, read(4, 1), Call("update", 3, 6, 7, 1), read(8, 1))
    assert not is_explained(first, read(4, 0))
    assert is_explained(cut_short, read(4, 0), Call("update", 3, 6, 7, 1), read(8, 1))
    assert not is_explained(cut_short, read(4, 1), Call("update", 3, 6, 7, 1), read(8, 1))
    assert is_explained(Call("delete", 9, 2), read(4, 0), read(6, None))
    assert not is_explained(Call("delete", 9, 2, 3, 1), read(4, 0))
    assert not is_explained(Call("delete", 8, 2, 5, 1), Call("delete", 9, 3, 6, 1))

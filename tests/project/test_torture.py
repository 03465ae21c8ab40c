import subprocess
import sys

from support import ROOT


def test_random_kills_lose_and_double_nothing():
    command = [sys.executable, ROOT / "scripts" / "torture.py", "--kills", "10", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["0 problems"]), done.stdout + done.stderr

"""The examples and the Pong measurement, at a tiny size."""

import re
import subprocess
import sys

import pytest

import replaydb
from support import ROOT, kill, owner_pid


def command(script, *options):
    return [sys.executable, ROOT / "scripts" / script, *map(str, options)]


def run(script, *options):
    done = subprocess.run(command(script, *options), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_sac_resumes_with_its_buffer_after_a_kill(tmp_path):
    pytest.importorskip("stable_baselines3")
    options = ["examples/sac_resume.py", "--folder", tmp_path, "--save-every", 110, "--test-episodes", 1]
    with subprocess.Popen(command(*options, "--steps", 10**6), stdout=subprocess.PIPE, text=True) as first:
        lines = [first.stdout.readline() for _ in range(2)]
        kill(first.pid, owner_pid(tmp_path / "run.duckdb"))
    assert lines == ["starting at step 0 with 0 transitions\n", "step 110\n"]
    printed = run(*options, "--steps", 130)
    step, held = map(int, re.match(r"starting at step (\d+) with (\d+) transitions", printed).groups())
    assert 110 <= step <= held and "mean return -" in printed
    with replaydb.open(tmp_path / "run.duckdb", in_process=True) as db:
        assert len(db["replay"]) == held + max(0, 130 - step)


def test_actors_feed_one_learner_at_the_rate_asked_for(tmp_path):
    pytest.importorskip("gymnasium")
    printed = run("examples/actors_learner.py", "--path", tmp_path / "lake.duckdb", "--actors", 2, "--updates", 50)
    steps = sum(map(int, re.findall(r"actor-\d: \d+ episodes, (\d+) steps", printed)))
    assert abs(steps - (100 + 50 * 64 / 8)) <= 500 / 8 + 1
    assert "the learned policy" in printed


def test_pong_stacks_come_back_exactly_and_small():
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    printed = run("bench.py", "pong", "--quick")
    assert "1,100 steps in 2 episodes" in printed and "\n0 of 1,356 transitions" in printed
    assert int(re.search(r"(\d+) bytes a step against the budget", printed)[1]) < 700

"""The examples and the Pong measurement, at a tiny size."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import replaydb
from support import ROOT, kill, owner_pid, shared_data


def command(script, *options):
    return [sys.executable, ROOT / "scripts" / script, *map(str, options)]


def run(script, *options):
    done = subprocess.run(command(script, *options), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def killed_after(line, store, *options):
    """What a script printed up to a line that starts so, at which it and the store's owner are killed."""
    printed = ""
    with subprocess.Popen(command(*options), stdout=subprocess.PIPE, text=True) as process:
        while (latest := process.stdout.readline()) and not latest.startswith(line):
            printed += latest
        kill(process.pid, owner_pid(store))
    return printed + latest


def test_sac_resumes_with_its_buffer_after_a_kill(tmp_path):
    pytest.importorskip("stable_baselines3")
    options = ["examples/sac_resume.py", "--folder", tmp_path, "--save-every", 110, "--test-episodes", 1]
    first = killed_after("step", tmp_path / "run.duckdb", *options, "--steps", 10**6)
    assert first == "starting at step 0 with 0 transitions\nstep 110\n"
    printed = run(*options, "--steps", 130)
    step, held = map(int, re.match(r"starting at step (\d+) with (\d+) transitions", printed).groups())
    assert 110 <= step <= held and "mean return -" in printed
    with replaydb.open(tmp_path / "run.duckdb", in_process=True) as db:
        assert len(db["replay"]) == held + max(0, 130 - step)


@pytest.mark.slow
def test_hindsight_solves_bit_flipping_across_a_kill(tmp_path):
    pytest.importorskip("stable_baselines3")
    options = ["examples/her_resume.py", "--folder", tmp_path, "--bits", 7, "--save-every", 500, "--test-episodes", 30]
    first = killed_after("step 500", tmp_path / "run.duckdb", *options, "--steps", 10**6)
    second = run(*options, "--steps", 2000)
    step, held = map(int, re.match(r"starting at step (\d+) with (\d+) transitions", second).groups())
    solved = [int(count) for count in re.findall(r"solves (\d+)", first + second)]
    assert 500 <= step <= held and solved[0] < 15 and solved[-1] >= 27


@pytest.mark.slow
def test_torchrl_resumes_after_a_kill_and_learns(tmp_path):
    pytest.importorskip("torchrl")
    path = tmp_path / "run.duckdb"
    options = ["examples/torchrl_resume.py", "--path", path, "--save-every", 5, "--test-episodes", 3]
    first = killed_after("saved at step 500", path, *options, "--steps", 10**6)
    second = run(*options, "--steps", 2000)
    assert int(re.match(r"starting with (\d+) transitions", second)[1]) >= 500
    untrained, trained = re.search(r"return of (\S+)", first), re.search(r"mean return (\S+) over", second)
    assert float(trained[1]) > 3 * float(untrained[1])
    with replaydb.open(path, in_process=True) as db:
        assert len(db["replay"]) == 2000 and db.check() == []


@pytest.mark.slow
def test_a_thousand_environments_and_offline_data_learn_across_a_kill(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("gymnasium")
    options = ["examples/many_envs.py", "--folder", tmp_path, "--save-every", 2]
    first = killed_after("step 2:", tmp_path / "run.duckdb", *options, "--steps", 10**6)
    second = run(*options[:3], "--steps", 60)
    step, held = map(int, re.match(r"starting at step (\d+) with (\d+) transitions", second).groups())
    returns = [int(mean) for mean in re.findall(r"return (\d+)", first + second)]
    assert step >= 2 and held >= 1000 * step and max(returns[:3]) < 100 and max(returns[3:]) > 200


def test_actors_feed_one_learner_at_the_rate_asked_for(tmp_path):
    pytest.importorskip("gymnasium")
    printed = run("examples/actors_learner.py", "--path", tmp_path / "lake.duckdb", "--actors", 2, "--updates", 50)
    steps = sum(map(int, re.findall(r"actor-\d: \d+ episodes, (\d+) steps", printed)))
    assert abs(steps - (100 + 50 * 64 / 8)) <= 500 / 8 + 1
    assert "the learned policy" in printed


def networks_of_six_layers():
    """The real table's networks that start with two given layers, or made-up ones without it."""
    try:
        real = json.loads(shared_data("nas/nas-bench-macro_cifar10.json").read_text())
    except pytest.skip.Exception:
        rng, networks = np.random.default_rng(0), ["".join(layers) for layers in itertools.product("012", repeat=6)]
        sizes = {network: sum(map(int, network)) + rng.random() for network in networks}
        return {network: {"mean_acc": size + rng.normal(), "flops": size} for network, size in sizes.items()}
    return {network[2:]: row for network, row in real.items() if network.startswith("22")}


@pytest.mark.slow
def test_the_architecture_search_ends_with_the_true_front_across_a_kill(tmp_path):
    table = networks_of_six_layers()
    (file := tmp_path / "table.json").write_text(json.dumps(table))
    options = ["examples/nas_front.py", file, "--path", path := tmp_path / "nas.duckdb"]
    killed_after(f"network {len(table) // 10 * 2},", path, *options)
    assert int(re.match(r"starting with (\d+)", run(*options))[1]) >= len(table) // 10 * 2 - 1
    points = np.array([(-row["mean_acc"], row["flops"]) for row in table.values()])
    beaten = [((points <= point).all(axis=1) & (points < point).any(axis=1)).any() for point in points]
    front = {network for network, is_beaten in zip(table, beaten, strict=True) if not is_beaten}
    with replaydb.open(path, in_process=True) as db:
        search = db["nas"]
        assert set(search.pareto()["action"]) == front <= set(search.to_dict()["action"]) and len(search) < 150
        assert db.sql("FROM meta.attempts WHERE final").num_rows == len(table) and db.check() == []


@pytest.mark.slow
def test_map_elites_prints_its_winners_whole_lineage_across_a_kill(tmp_path):
    options = ["examples/map_elites.py", "--path", path := tmp_path / "arm.duckdb"]
    killed_after("evaluation", path, *options, "--evaluations", 10**6)
    printed = run(*options, "--evaluations", 1200)
    lineage = [json.loads(action) for action in re.findall(r"(?:held|evicted): (.*)", printed)]
    with replaydb.open(path, in_process=True) as db:
        results = db["arm"].history()
        assert lineage[0] == results["action"][results["score"].argmax()] and lineage[-1] == results["action"][0]
        cells = db.sql("SELECT max(score) AS best FROM history.arm GROUP BY cell ORDER BY best DESC")
        assert db["arm"].elites()["score"].tolist() == cells["best"].to_pylist()
    assert "evicted" in printed and np.abs(np.diff(lineage, axis=0)).max() < 1.2  # each step is one mutation


def test_pong_stacks_come_back_exactly_and_small():
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    printed = run("bench.py", "pong", "--quick")
    assert "1,100 steps in 2 episodes" in printed and "\n0 of 1,356 transitions" in printed
    assert int(re.search(r"(\d+) bytes a step against the budget", printed)[1]) < 700


@pytest.mark.slow
def test_trl_learns_from_each_group_once_while_both_sides_are_killed(tmp_path):
    pytest.importorskip("trl")
    printed = run("examples/grpo_trl.py", "--folder", tmp_path, "--steps", 28, "--kills", 3)
    rewards = [float(reward) for reward in re.findall(r"mean reward (\S+)", printed)]
    assert rewards[-1] > rewards[0] + 0.15 and re.match(r"[12] kills of the trainer", printed)
    assert "trained on each of its 112 groups exactly once" in printed

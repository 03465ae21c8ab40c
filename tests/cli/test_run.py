"""`replaydb run`, with real commands."""

import itertools
import json
import shlex
import signal
import subprocess
import sys

import pytest

from support import eventually, has_ended, kill

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the evaluators are shell scripts")


@pytest.fixture
def arguments(store, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(candidates, script, *options):
        (tmp_path / "candidates.jsonl").write_text("".join(f"{line}\n" for line in candidates))
        command = ["sh", "-c", script] if isinstance(script, str) else script
        return ["run", store, "--from", "candidates.jsonl", "--into", name, *options, "--", *command]

    return make


@pytest.fixture
def start():
    started = []

    def start(arguments):
        command = [sys.executable, "-m", "replaydb", *map(str, arguments)]
        heed_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
        started.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=heed_ctrl_c))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def attempts(db, name, columns="status"):
    table = db.sql(f"SELECT {columns} FROM meta.attempts WHERE collection = ? ORDER BY started", [name])
    return [row[0] if len(row) == 1 else row for row in zip(*table.to_pydict().values(), strict=True)]


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_candidates_reach_the_command_as_written_and_once(cli, db, name, arguments, tmp_path):
    distinct = ['"007"', "7", '"7"', '{"b": 1.0, "a": "é $(touch x)"}', "[1, 11]", "null", "18446744073709551617"]
    command = arguments([*distinct, "", " 7", '{"a": "é $(touch x)", "b": 1.00}'], "tee -a seen | wc -c", "--json")
    assert cli(*command).json()["best"]["action"] == {"a": "é $(touch x)", "b": 1}
    assert cli(*command).json()["evaluated_now"] == 0
    assert lines(tmp_path / "seen") == distinct
    assert db[name].lookup("007").score == 6


def test_the_command_runs_without_a_shell(cli, db, name, arguments, tmp_path):
    assert cli(*arguments([1], ["printf", "%s\n%s\n\n", "$(touch x); *", "-1.5e1"])).code == 0
    assert db[name].lookup(1).score == -15
    assert not (tmp_path / "x").exists()


def test_an_object_gives_fields_and_stderr_is_saved(cli, db, name, arguments):
    answer = json.dumps({"loss": 0.5, "rank": 3, "curve": [1.5, 2], "tags": ["a"], "m": {"n": 1}})
    assert cli(*arguments([1], f"echo warm >&2; echo log; echo '{answer}'", "--score", "loss")).code == 0
    assert db.sql(f"SELECT score, rank_2, curve, tags, m, stderr FROM {name}").to_pylist() == [
        {"score": 0.5, "rank_2": 3, "curve": [1.5, 2], "tags": '["a"]', "m": {"n": 1}, "stderr": "warm\n"}
    ]


def test_fields_that_do_not_fit_never_cost_the_score(cli, db, name, arguments):
    answers = ['{"score": 1, "n": 1, "v": [1]}', '{"score": 2, "n": 2, "v": [1, 2]}', '{"score": 3, "n": "x"}']
    ran = cli(*arguments(answers, "cat"))
    assert ran.code == 0 and ran.err.count("Note") == 1
    assert db.sql(f"SELECT score, n, output FROM {name} ORDER BY score").to_pydict() == {
        "score": [1, 2, 3], "n": [1, 2, None], "output": [None, None, answers[2]],
    }  # fmt: skip


def test_failures_are_retried_logged_and_can_be_taken_up_again(cli, db, name, arguments):
    flaky = "read n; [ $n = 1 ] && [ -e once ] && echo 5 && exit; touch once; echo 9; echo oops $n >&2; exit 3"
    ran = cli(*arguments([1, 2], flaky, "--retries", 1))
    assert ran.code == 1 and "2 failed: exit code 3: oops 2" in ran.err and "--retries 2 tries again" in ran.err
    assert attempts(db, name, "action_str, error") == [
        ("1", "exit code 3\noops 1"), ("1", None), *[("2", "exit code 3\noops 2")] * 2,
    ]  # fmt: skip
    assert cli(*arguments([1, 2], "cat", "--retries", 1)).code == 1
    assert cli(*arguments([1, 2], "cat", "--retries", 2, "--same-scores")).code == 0
    assert db[name].top_k(2)["score"].tolist() == [5, 2]


def test_output_without_a_score_fails_and_nan_is_final(cli, db, name, arguments):
    outputs = ['"text"', "[1]", "true", '{"loss": 1}', '{"score": true}', '{"score": null}']
    assert cli(*arguments(outputs, "cat", "--retries", 0)).code == 1
    assert attempts(db, name, "status, final") == [("failed", False)] * 5 + [("failed", True)]


def test_a_flood_of_output_is_bounded(cli, db, name, arguments):
    flood = "head -c 30000000 /dev/zero; head -c 30000000 /dev/zero >&2; echo end >&2; echo; echo 4"
    assert cli(*arguments([json.dumps("x" * 200_000)], flood)).code == 0  # and it never reads its input
    best = db[name].top_k(1)
    assert best["score"][0] == 4 and best["stderr"][0].endswith("end\n") and len(best["stderr"][0]) < 9000


def test_a_timeout_ends_the_whole_process_group(cli, db, name, arguments, tmp_path):
    stubborn = "trap '' TERM; sleep 600 & echo $! > child; echo 1; wait"
    assert cli(*arguments([1], stubborn, "--timeout", 1, "--retries", 0)).code == 1
    assert attempts(db, name, "error") == ["timed out after 1 s"]
    eventually(lambda: all(has_ended(int(pid)) for pid in lines(tmp_path / "child")))


def test_a_command_that_cannot_start_costs_no_attempts(cli, db, name, arguments, tmp_path):
    assert "no program" in cli(*arguments([1, 2, 3], ["./absent"])).err
    assert name not in db
    (tmp_path / "broken").write_text("#!/no/such/interpreter\n")
    (tmp_path / "broken").chmod(0o755)
    ran = cli(*arguments([1, 2, 3], ["./broken"], "--retries", 0))
    assert ran.code == 1 and "Could not start" in ran.err
    assert attempts(db, name) == ["released"]
    assert cli(*arguments([1, 2, 3], "cat", "--retries", 0, "--json")).json()["evaluated"] == 3


@pytest.mark.parametrize("line", ["007", "{'a': 1}", "NaN", '{"a": 1, "a": 2}', '"\\ud800"', "[" * 5000])
def test_a_bad_candidate_is_named_before_anything_runs(cli, db, name, arguments, line):
    ran = cli(*arguments([1, line], "cat"))
    assert ran.code == 1 and "line 2" in ran.err
    assert name not in db


@pytest.mark.parametrize(
    ("sent", "code", "status"),
    [(signal.SIGINT, 130, "released"), (signal.SIGTERM, 130, "released"), (signal.SIGKILL, -9, "lost")],
)
def test_a_stopped_run_leaves_no_command_and_resumes(cli, db, name, arguments, start, tmp_path, sent, code, status):
    runner = start(arguments([1, 2, 3], "sleep 600 & sleep 0.1; echo $! >> children; wait", "-j", 2, "--retries", 0))
    eventually(lambda: len(lines(tmp_path / "children")) == 2)
    runner.send_signal(sent)
    assert runner.wait(60) == code
    eventually(lambda: all(has_ended(int(pid)) for pid in lines(tmp_path / "children")))
    assert cli(*arguments([1, 2, 3], "cat", "--retries", 0)).code == 0
    assert attempts(db, name) == [status] * 2 + ["done"] * 3


def test_copies_share_the_work_and_kills_repeat_nothing_finished(db, name, arguments, start, tmp_path):
    keys = ["".join(digits) for digits in itertools.product("012", repeat=4)]
    # Each command waits while as many have started as the gate allows.
    script = """read key; echo $key >> seen; while [ $(wc -l < seen) -gt $(cat gate) ]; do sleep 0.02; done
        echo $key | tr -d '"' | sed 's/2220/2222/'"""
    command = arguments(map(json.dumps, keys), script, "-j", 2)
    for gate in 20, 40:
        (tmp_path / "gate").write_text(str(gate))
        runner = start(command)
        eventually(lambda gate=gate: len(lines(tmp_path / "seen")) > gate)
        kill(runner.pid)
    finished, seen = set(attempts(db, name, "if(final, action_str, '')")), len(lines(tmp_path / "seen"))
    copies = [start(command), start(command)]
    eventually(lambda: len(lines(tmp_path / "seen")) == seen + 4)
    (tmp_path / "gate").write_text("1000")
    assert [copy.wait(60) for copy in copies] == [0, 0]
    later = lines(tmp_path / "seen")[seen:]
    assert sorted(later) == sorted(set(map(json.dumps, keys)) - finished)
    assert attempts(db, name).count("done") == len(keys)
    assert set(db[name].top_k(2)["action"]) == {"2220", "2222"}


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "dead"), [(2, [1]), (4, [0, 1, 3])])
def test_a_dead_slot_uses_up_no_candidates_retries(cli, db, name, arguments, jobs, dead):
    script = f"case $REPLAYDB_SLOT in {'|'.join(map(str, dead))}) echo no GPU >&2; exit 1;; esac; sleep 0.05; cat"
    ran = cli(*arguments(range(20), script, "-j", jobs, "--retries", 1))
    assert ran.code == 0 and db[name].stats().evaluated == 20
    assert [slot for slot in range(jobs) if f"REPLAYDB_SLOT={slot} " in ran.out] == dead


def test_a_program_that_fails_everywhere_ends_and_blames_no_slot(cli, db, name, arguments):
    ran = cli(*arguments(range(8), "exit 1", "-j", 3, "--retries", 1))
    assert ran.code == 1 and "Slot" not in ran.out and attempts(db, name) == ["failed"] * 16


def test_a_changed_program_is_refused_and_its_results_can_be_redone(cli, db, store, name, arguments, tmp_path):
    (script := tmp_path / "score.sh").write_text('cat >> "$1"; echo 1')
    command = arguments(['{"b": 1.0, "a": 2}'], ["sh", "score.sh", "log"])
    assert cli(*command).err == cli(*command).err == ""  # its log has changed, and it has not
    script.write_text('cat >> "$1"; echo 2')
    refused = cli(*command)
    assert (refused.code, refused.out) == (1, "") and "1 result of" in refused.err and "different prog" in refused.err
    assert cli("run", store, "--into", name, "--same-scores", "--", "sh", "score.sh", "log").code == 0
    assert db[name].stats().best == 1
    assert cli(*shlex.split(refused.err.partition("with: replaydb ")[2])).code == 0
    assert cli("run", store, "--into", name, "--", "sh", "score.sh", "log").err == "" and db[name].stats().best == 2
    assert lines(tmp_path / "log") == ['{"b": 1.0, "a": 2}', '{"b":1.0,"a":2}']


def test_an_object_gives_a_searchs_objectives(cli, db, name, arguments):
    search = db.search(name, goal={"loss": "min", "ms": "min"})
    answers = ['{"loss": 1, "ms": 2, "n": 5}', '{"loss": 0, "ms": null}', '{"loss": 0}', "3"]
    assert cli(*arguments(answers, "cat", "--retries", 0)).code == 1
    assert (search.pareto()["n"].tolist(), search.stats().evaluated, search.stats().queued) == ([5], 2, 2)


def test_one_and_its_float_are_two_candidates_and_a_failure_keeps_its_members(cli, db, name, arguments):
    assert cli(*arguments(["1", "1.0"], """read n; echo "{\\"score\\": null, \\"given\\": \\"$n\\"}" """)).code == 0
    assert [db[name].lookup(action).fields["given"] for action in (1, 1.0)] == ["1", "1.0"]


def test_the_program_is_given_no_token_and_none_is_stored(cli, db, name, arguments, tmp_path, monkeypatch):
    token, other = "made-up-token-0123456789", "made-up-token-for-readers"
    (tmp_path / "token").write_text(other + "\n")
    for variable, value in [
        ("REPLAYDB_TOKEN", token),
        ("ALIAS", f"x{token}"),
        ("REPLAYDB_READONLY_TOKEN_FILE", "token"),
    ]:
        monkeypatch.setenv(variable, value)
    assert cli(*arguments([1], "env > seen; cat token >&2; echo 1")).code == 0
    seen = (tmp_path / "seen").read_text()
    assert "REPLAYDB_SLOT" in seen and token not in seen and "_TOKEN_FILE=token" not in seen
    assert db[name].lookup(1).fields == {"stderr": "[token]\n"}


def test_a_lower_limit_needs_shrink(cli, db, name, arguments):
    assert cli(*arguments(range(4), "cat")).code == 0
    assert "--shrink" in cli(*arguments(range(4), "cat", "--capacity", 2)).err and len(db[name]) == 4
    assert cli(*arguments(range(4), "cat", "--capacity", 2, "--shrink")).code == 0 and len(db[name]) == 2


@pytest.mark.parametrize(("words", "file"), [(["-m", "my.score"], "my/score.py"), (["--with=my/a.yaml"], "my/a.yaml")])
def test_a_changed_module_or_option_file_is_another_program(cli, arguments, tmp_path, words, file):
    (tmp_path / "my").mkdir()
    for text, code in (("one", 0), ("one", 0), ("two", 1)):
        (tmp_path / file).write_text(text)
        assert cli(*arguments([1], ["sh", "-c", "cat", *words])).code == code


def test_a_new_version_evaluates_again_and_an_infeasible_answer_is_never_best(cli, db, name, arguments):
    answers = ['{"score": 1}', '{"score": 5, "feasible": false}']
    assert cli(*arguments(answers, "cat", "--json")).json()["best"]["score"] == 1
    assert cli(*arguments(answers, "echo 0.5", "--version", "v2", "--json")).json()["best"]["score"] == 0.5
    refused = cli(*arguments(answers, "echo 0.7"))
    assert "2 results" in refused.err and "--version" in refused.err
    assert cli(*shlex.split(refused.err.partition("with: replaydb ")[2])).code == 0
    assert db[name].history()["version"].tolist() == [None, None] and db[name].stats().queued == 2


def test_an_outage_uses_up_no_retries(cli, db, name, arguments, tmp_path):
    script = "[ -e down ] && exit 1; [ -e worked ] || touch down worked; cat"
    command = arguments(range(6), script, "--retries", 0, "--patience", 0.2)
    ran = cli(*command)
    assert ran.code == 1 and "Every command has failed" in ran.err and db[name].stats().given_up == 0
    (tmp_path / "down").unlink()
    assert cli(*command).code == 0 and db[name].stats().evaluated == 6


def test_watch_shows_failures_and_what_was_given_up(cli, store, name, arguments):
    assert cli(*arguments([1, 2], "exit 1", "--retries", 1)).code == 1
    (row,) = (
        row
        for row in cli("watch", store, "--once", "--json", "--interval", 0.1).json()["collections"]
        if row["name"] == name
    )
    assert (row["failures"], row["given_up"]) == (4, 2) and "given up" in cli(
        "watch", store, "--once", "--interval", 0.1
    ).out

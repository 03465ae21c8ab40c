"""Forks, pools, and scripts that never call close()."""

import subprocess
import sys
import textwrap

import pytest

import replaydb
from support import kill, owner_pid, run_python


def stored(path):
    with replaydb.open(path, in_process=True) as db:
        assert db.check() == []
        return sorted(db["b"].to_dict()["n"].tolist())


@pytest.mark.parametrize("in_process", [False, True])
def test_a_script_that_forgets_to_close_loses_nothing(path, in_process):
    run_python(
        f"""
        import gc
        def main():
            buffer = replaydb.open(sys.argv[1], in_process={in_process}).buffer("b")
            buffer.add({{"n": 1}}), buffer.add({{"n": 2}})
        main()
        gc.collect()
        """,
        path,
    )
    assert [file.name for file in path.parent.iterdir()] == [path.name]
    assert stored(path) == [1, 2]


@pytest.mark.parametrize("in_process", [False, True])
def test_forked_children_harm_neither_the_log_nor_the_lock(path, spawn, in_process):
    run = spawn(
        f"""
        import gc, os
        db = replaydb.open(sys.argv[1], in_process={in_process})
        buffer = db.buffer("b")
        buffer.add({{"n": 0}}), db.sql("FROM b"), buffer.add({{"n": 1}})
        for ending in ("exit", "close", "write"):
            if os.fork() == 0:
                if ending == "close":
                    db.close()
                    del db, buffer
                    gc.collect()
                if ending == "write":
                    try:
                        buffer.add({{"n": 3}})
                    except replaydb.Closed as error:
                        assert "in_process" in str(error)
                sys.exit()
            assert os.wait()[1] == 0
        buffer.add({{"n": 2}}), db.flush()
        if (child := os.fork()):
            print(child, flush=True)
        os.read(0, 1)
        """,
        path,
    )
    lingering = int(run.stdout.readline())
    try:
        with pytest.raises(TimeoutError):
            replaydb._transport.election.Seat(path.resolve()).lock(".lock").acquire(timeout=0)
        kill(*{run.pid, owner_pid(path)})
        assert stored(path) == [0, 1, 2] + [3] * (not in_process)
    finally:
        kill(lingering)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_rows_are_there_when_their_results_are(path, method):
    script = path.with_name("script.py")
    script.write_text(
        textwrap.dedent("""
        import multiprocessing, sys, replaydb
        from concurrent.futures import ProcessPoolExecutor

        def add(buffer, n):
            buffer.add({"n": n})

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[2])
            buffer = replaydb.open(sys.argv[1]).buffer("b")
            with context.Pool(2) as pool:  # leaving it kills the workers
                pool.starmap(add, [(buffer, n) for n in range(20)])
            assert len(buffer) == 20
            with ProcessPoolExecutor(1, context) as pool:
                pool.submit(add, buffer, 20).result()
                assert len(buffer) == 21
            worker = context.Process(target=add, args=(buffer, 21))
            worker.start(), worker.join()
            assert len(buffer) == 22
        """)
    )
    subprocess.run([sys.executable, script, path, method], check=True)
    assert stored(path) == list(range(22))


def test_a_pool_that_cannot_be_hooked_is_warned_of(path):
    script = """
        import multiprocessing, warnings

        def task(path):
            multiprocessing.current_process()._args = ()  # as if a later Python kept them elsewhere
            with warnings.catch_warnings(record=True) as caught, replaydb.open(path):
                return [str(warning.message) for warning in caught]

        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(task, [sys.argv[1]]))
    """
    assert "Call flush() at the end of each task" in run_python(script, path)

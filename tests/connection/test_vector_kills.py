import numpy as np

import replaydb
from support import kill, owner_pid

ENVS = 500


def test_open_episodes_go_on_under_new_owners_and_keep_their_streams(path):
    with replaydb.open(path) as db:
        writers = [db.episodes("e").vector_writer(ENVS, stream=name) for name in ("a", "b-1")]
        obs = np.arange(ENVS) * 100.0
        for step in range(9):
            for writer in writers:
                writer.reset(obs + step, mask=writer.episodes < 0)
                writer.step(np.arange(ENVS), np.ones(ENVS), obs + step + 1, (np.arange(ENVS) % 5 == 0) & (step == 4))
            if step in (2, 5):
                db.flush() if step == 2 else len(db["e"])
                kill(owner_pid(path))
        runs = db["e"].sequences(200, 9, across=True)
        assert (runs["obs"] == runs["action"] * 100 + np.arange(9)).all()
        totals = db.sql(
            "SELECT stream, sum(return) AS n, count_if(status = 'open') AS open FROM meta.episodes GROUP BY 1"
        )
        assert {tuple(row.values()) for row in totals.to_pylist()} == {
            (f"{name}-{env}", 9, 1) for name in ("a", "b-1") for env in range(ENVS)
        }
        assert len(db["e"]) == 18 * ENVS and db.check() == []

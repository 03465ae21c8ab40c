"""A group that arrives whole stays whole."""

import pytest


def answers_by_group(db):
    return db.sql("SELECT list(answer ORDER BY _seq) FROM q GROUP BY _group ORDER BY min(_seq)")[0].to_pylist()


@pytest.mark.parametrize("staged", [False, True])
def test_a_stranded_row_mixes_with_no_whole_group(db, staged):
    queue = db.buffer("q", group_by="prompt", group_size=2)
    write = queue.stage if staged else queue.extend
    write({"prompt": ["p"], "answer": ["left over"]})
    write({"prompt": ["p", "q", "p", "q"], "answer": list("acbd")})
    ids = write({"prompt": ["p"] * 4, "answer": list("efgh")})
    queue.refresh()
    assert answers_by_group(db) == [["left over"], list("ab"), list("cd"), list("ef"), list("gh")]
    assert db.sql("SELECT _group FROM q WHERE answer = 'f'")[0][0].as_py() == ids[0]
    db.buffer("q", capacity=100)  # which loads it again
    with queue.take(4, timeout=0) as lease:
        assert "".join(lease.batch["answer"]) == "abcdefgh"
    queue.add({"prompt": "p", "answer": "late"})
    assert answers_by_group(db)[0] == ["left over", "late"]
    assert queue.delete(where="answer = 'left over'") == 2
    assert len(queue.sample(4, groups=True, replace=False, where="_group > 0")) == 8

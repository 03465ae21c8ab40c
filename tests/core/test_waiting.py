"""What every asyncio call is built on."""

import asyncio
import threading

import pytest

import replaydb
from replaydb._client.waiting import off_loop, wait_for_async
from replaydb._kernel.protocol import Held


class Connection:
    """The waits use one only to tell whose threads and lines are whose."""


def test_a_thousand_tasks_wait_in_turn_on_a_few_threads():
    connection, stock, asked, threads = Connection(), [], [], set()

    def attempt(left):
        asked.append(left)
        threads.add(threading.get_ident())
        return stock.pop() if stock else Held("stock")

    async def main():
        tasks = [asyncio.create_task(wait_for_async(connection, "b", None, attempt, "line")) for _ in range(1000)]
        while len(asked) < 1005:
            await asyncio.sleep(0.01)
        stock.extend(range(1000))
        return await asyncio.gather(*tasks)

    assert sorted(asyncio.run(main())) == list(range(1000))
    assert len(threads) <= 8 and threading.get_ident() not in threads
    assert len(asked) < 2500 and set(asked) == {0}


def test_a_timeout_holds_for_a_task_that_is_not_first_in_line():
    connection = Connection()

    async def main():
        first = asyncio.create_task(wait_for_async(connection, "b", None, lambda left: Held("rows"), "line"))
        for timeout in (0.05, 0):
            with pytest.raises(replaydb.Timeout, match=r"'b' waited .* for rows"):
                await wait_for_async(connection, "b", timeout, lambda left: Held("rows"), "line")
        assert not first.done()

    asyncio.run(main())


def test_a_cancellation_waits_for_the_work_and_a_second_one_does_not():
    connection, gate, done = Connection(), threading.Event(), []

    def work(name):
        gate.wait(30)
        done.append(name)
        raise replaydb.Error("nobody hears of this")

    async def main():
        patient, hasty = (asyncio.create_task(off_loop(connection, work, name)) for name in ("patient", "hasty"))
        for task in (patient, hasty, hasty):
            await asyncio.sleep(0.01)
            task.cancel()
        await asyncio.wait([hasty])
        assert hasty.cancelled() and not patient.done()
        gate.set()
        await asyncio.wait([patient])
        assert patient.cancelled() and "patient" in done

    asyncio.run(main())

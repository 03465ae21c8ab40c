"""Episodes on a buffer's storage.

A row holds an action, its reward and the observation (or newest frame) that it led to, so each observation
is stored once. An episode starts with `frame_stack` rows that hold only the frames of its first observation.
A row is a step, and can be sampled, while the `frame_stack` rows before it in its episode are there.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
import sqlalchemy as sa

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.episode_log import EpisodeLog
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import IndexColumn
from replaydb._engine.rows.rowset import Derived, Watcher
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import InvalidInput, NotFound
from replaydb._protocol import MAX_DRAWS, Drawn, Sample, Stats

EPISODE, STEP, TERMINATED, TRUNCATED, REWARD = ("episode",), ("step",), ("terminated",), ("truncated",), ("reward",)

_EPISODE_ID = IndexColumn(np.int64)
_BACK = IndexColumn(np.int32)  # how many positions earlier the episode's previous row is; 0 if it is not held
_FORWARD = IndexColumn(np.int32)  # how many positions later its next row is; 0 if there is none yet
_IS_STEP = IndexColumn(np.bool_)  # all the frames of its observation are held, so it can be sampled


class LiveEpisodes(LiveBuffer, Watcher):
    """Rows are linked by their distance in the index. Eviction is FIFO, so distances never change."""

    def __init__(self, context: Context, entry: Entry, log: EpisodeLog) -> None:
        super().__init__(context, entry)
        self.steps = self.episodes = 0
        self._log, self._stack = log, self.settings.frame_stack
        self._tails: dict[int, int] = {}  # the arrival number of each unfinished episode's last row
        for column in (_BACK, _FORWARD, _IS_STEP):
            self.index.add_column(column)

    def _derived(self) -> list[Derived]:
        return [Derived(_EPISODE_ID, [EPISODE], lambda rows: rows.stored(EPISODE))]

    def _load_parts(self, cursor: Cursor) -> None:
        index, end = self.index, self.index.end
        order = index[_EPISODE_ID][:end].argsort(kind="stable")
        linked = np.flatnonzero(np.diff(index[_EPISODE_ID][order]) == 0)
        index[_FORWARD][order[linked]] = index[_BACK][order[linked + 1]] = order[linked + 1] - order[linked]
        places = np.arange(end)
        before = places - np.maximum.accumulate(np.where(index[_BACK][order] == 0, places, 0))
        index[_IS_STEP][order] = before >= self._stack
        self.steps = int(index[_IS_STEP].sum())
        unfinished = sa.select(schema.episodes.c.episode).where(schema.episodes.c.status.in_(["open", "interrupted"]))
        lasts = np.flatnonzero(index[_FORWARD][:end] == 0)
        lasts = lasts[np.isin(index[_EPISODE_ID][lasts], [episode for (episode,) in cursor.all(unfinished)])]
        self._tails = dict(zip(index[_EPISODE_ID][lasts].tolist(), self.index.seq[lasts].tolist(), strict=True))
        episodes = schema.episodes
        self.episodes = cursor.one(sa.select(sa.func.count()).where(episodes.c.collection == self.entry.id))
        self.rows.watchers.insert(0, self)  # priorities need to know which new rows are steps

    def __len__(self) -> int:
        return self.steps

    def drawable(self) -> Array:
        return self.index[_IS_STEP]

    def stats(self) -> Stats:
        return msgspec.structs.replace(super().stats(), episodes=self.episodes)

    def forget_tail(self, episode: int) -> None:
        self._tails.pop(episode, None)

    # Writing

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        rewarded = REWARD in rows.layout.number and rows.stored(REWARD).shape == (len(rows),)
        rewards = rows.stored(REWARD).astype(float).tolist() if rewarded else [0.0] * len(rows)
        columns = (rows.stored(path).tolist() for path in (EPISODE, STEP, TERMINATED, TRUNCATED))
        progress: dict[int, tuple[int, float, str]] = {}
        for episode, step, terminated, truncated, reward in zip(*columns, rewards, strict=True):
            steps, total, _ = progress.get(episode, (0, 0.0, ""))
            status = "terminated" if terminated else "truncated" if truncated else "open"
            progress[episode] = steps + (step >= 0), total + reward, status
        super().append(rows)
        for episode, (steps, total, status) in progress.items():
            self._log.advance(episode, steps, total, status)
            if status != "open":
                self.forget_tail(episode)

    def evict_oversized(self, positions: Array) -> None:
        """Nothing: a hole in mid-episode would break the links, and FIFO gets there by itself."""

    def added(self, span: slice) -> None:
        index, stack = self.index, self._stack
        back, forward, is_step = index[_BACK], index[_FORWARD], index[_IS_STEP]
        first_seq = index.seq.item(span.start)
        for offset, episode in enumerate(index[_EPISODE_ID][span].tolist()):
            position, seq = span.start + offset, first_seq + offset
            gap = seq - self._tails.get(episode, seq)
            previous = position - gap
            if gap and previous >= 0 and index.alive.item(previous):
                back[position] = forward[previous] = gap
                oldest = previous
                for _ in range(stack - 1):  # an evicted row's successor links back to nothing
                    oldest -= back.item(oldest) or oldest + 1
                    if oldest < 0:
                        break
                if oldest >= 0:
                    is_step[position] = True
                    self.steps += 1
            self._tails[episode] = seq

    def _evict(self, positions: Array) -> None:
        index = self.index
        window, lengths = self._following(positions, self._stack + 1)
        orphans = window[lengths > self._stack, -1]
        orphans = orphans[index[_IS_STEP][orphans]]
        index[_IS_STEP][orphans] = False
        index[_BACK][window[lengths > 1, 1]] = 0
        self.steps -= len(orphans)
        self.priorities.reweigh(orphans)
        self.evictions.evict(positions, counted=len(orphans))

    # Reading

    def _following(self, positions: Array, steps: int) -> tuple[Array, Array]:
        """Each position and those after it in its episode, the last repeated, and how many are distinct."""
        forward = self.index[_FORWARD]
        window = np.empty((len(positions), steps), np.int64)
        window[:, 0] = positions
        if steps == 1:
            return window, np.ones(len(positions), np.int64)
        for column in range(1, steps):
            window[:, column] = positions = positions + forward.take(positions)
        return window, (window != window[:, -1:]).sum(axis=1) + 1

    def _has_steps(self, positions: Array, steps: int) -> Array:
        if steps == 1:
            return self.drawable().take(positions)
        forward = self.index[_FORWARD]
        which = np.flatnonzero(self.drawable().take(positions))
        reached = positions[which]
        for _ in range(steps - 1):
            gaps = forward.take(reached)
            which, reached = which[gaps > 0], (reached + gaps)[gaps > 0]
            if not len(which):
                break
        qualifies = np.zeros(len(positions), bool)
        qualifies[which] = True
        return qualifies

    def _windows(self, positions: Array, steps: int) -> tuple[Rows, bytes]:
        """For each step: the frames of its observation, then itself and the steps that follow."""
        if len(positions) * (steps + self._stack) > MAX_DRAWS:
            raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} steps. Ask for fewer or shorter ones.")
        window, lengths = self._following(positions, steps)
        earlier = np.empty((len(positions), self._stack), np.int64)
        for column in reversed(range(self._stack)):
            earlier[:, column] = positions = positions - self.index[_BACK].take(positions)
        return self.rows.read(np.concatenate([earlier, window], axis=1).reshape(-1)), lengths.tobytes()

    def positions_of(self, ids: Array, skip_missing: bool) -> Array:
        positions = super().positions_of(ids, skip_missing)
        if not skip_missing and not self.drawable()[positions].all():
            raise NotFound(f"A step of {self.entry.name!r} that was asked for has been evicted.")
        steps: Array = positions[self.drawable()[positions]]
        return steps

    def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        rows, lengths = self._windows(self.positions_of(ids, skip_missing), 1)
        return Drawn(rows.pack(), lengths=lengths)

    def candidates(self, request: Sample, allowed: Array | None) -> Array:
        positions = super().candidates(request, allowed)
        whole: Array = positions[self._has_steps(positions, request.steps if request.whole else 1)]
        return whole

    def sample(self, request: Sample, allowed: Array | None, use: bool) -> Drawn:
        needed = request.steps if request.whole else 1
        draw = self.sampler.draw(request, allowed, lambda positions: self._has_steps(positions, needed))
        draw.population = min(draw.population, self.steps)
        self.count_samples(len(draw.positions))
        rows, lengths = self._windows(draw.positions, request.steps)
        drawn = draw.with_rows(rows)
        drawn.lengths = lengths
        return drawn

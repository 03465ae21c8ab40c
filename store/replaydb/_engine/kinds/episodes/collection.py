"""Episodes on a buffer's storage. links.py says what its rows hold."""

from collections.abc import Callable, Sequence
from functools import cached_property

import msgspec
import numpy as np
import sqlalchemy as sa

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.commit.clients import Holder
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.episode_log import RECORD_BYTES, EpisodeLog
from replaydb._engine.kinds.episodes import walks
from replaydb._engine.kinds.episodes.goals import Goals
from replaydb._engine.kinds.episodes.links import EPISODE_ID, IS_STEP, STEP_NUMBER, Links
from replaydb._engine.kinds.episodes.progress import EPISODE, STEP, Progress, progress_of
from replaydb._engine.kinds.episodes.streams import Streams
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.rowset import Derived, Watcher
from replaydb._engine.selectors.sampling import Draw
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import Empty, InvalidInput, NotFound
from replaydb._protocol import MAX_DRAWS, Drawn, Sample, Stats


class LiveEpisodes(LiveBuffer, Watcher):
    def __init__(self, context: Context, entry: Entry, log: EpisodeLog) -> None:
        super().__init__(context, entry)
        self.episodes = 0
        self.log, self._stack = log, self.settings.frame_stack
        self._links = Links(self.index, self._stack)
        self._has_gaps = False  # rows have been deleted since the index was last compacted

    def _derived(self) -> list[Derived]:
        return [
            Derived(EPISODE_ID, [EPISODE], lambda rows: rows.stored(EPISODE)),
            Derived(STEP_NUMBER, [STEP], lambda rows: rows.stored(STEP)),
        ]

    def _load_parts(self, cursor: Cursor) -> None:
        episodes = schema.episodes
        unfinished = sa.select(episodes.c.episode).where(episodes.c.status.in_(["open", "interrupted"]))
        self._links.load([episode for (episode,) in cursor.all(unfinished)])
        self.episodes = cursor.one(sa.select(sa.func.count()).where(episodes.c.collection == self.entry.id))
        self.rows.watchers.insert(0, self)  # priorities need to know which new rows are steps

    @cached_property
    def _streams(self) -> Streams:
        return Streams(self.rows, self.log)

    @cached_property
    def _goals(self) -> Goals:
        return Goals(self.rows, self.log, self._stack)

    def __len__(self) -> int:
        return self._links.steps

    def drawable(self) -> Array:
        return self.index[IS_STEP]

    def stats(self) -> Stats:
        return msgspec.structs.replace(
            super().stats(), episodes=self.episodes, ledger_bytes=self.episodes * RECORD_BYTES
        )

    # Writing

    def begin(self, episode: int, stream: str, holder: Holder) -> None:
        self.episodes += 1
        self.log.begin(episode, self.entry.id, stream, holder)

    def interrupt(self, episode: int) -> None:
        self._links.forget_tail(episode)
        self.log.interrupt(episode)

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """Steps that do not carry on a recorded episode are dropped: it was deleted, or a restore took it back."""
        progress = progress_of(rows, "open")
        records = self.log.records(progress)
        for episode, made in list(progress.items()):
            if episode not in records or records[episode].length + made.steps != made.length:
                rows = rows.take(np.flatnonzero(rows.stored(EPISODE) != episode))
                del progress[episode]
        self._append(rows, progress, unfinished="open")

    def append_whole(self, rows: Rows, stream: str, holder: Holder) -> None:
        """Episodes that no writer holds open. Each begins at the row whose id is the episode's."""
        for episode in rows.ids[rows.ids == rows.stored(EPISODE)].tolist():
            self.begin(episode, stream, holder)
        self._append(rows, progress_of(rows, "interrupted"), unfinished="interrupted")

    def _append(self, rows: Rows, progress: dict[int, Progress], unfinished: str) -> None:
        super().append(rows)
        for episode, (steps, reward, status, _) in progress.items():
            self.log.advance(episode, steps, reward, status)
            if status != unfinished:
                self._links.forget_tail(episode)

    def evict_oversized(self, positions: Array) -> None:
        """Nothing: a hole in mid-episode would break the links, and FIFO gets there by itself."""

    def added(self, span: slice) -> None:
        self._links.add(span)

    def _evict(self, positions: Array) -> None:
        orphans = self._links.unlink(positions)
        for watcher in self.rows.watchers:
            watcher.withdrawn(orphans)
        self.evictions.evict(positions, counted=len(orphans))

    def remove_episodes(self, positions: Array) -> int:
        """These are all the rows of some episodes, whose records go too. Returns how many were steps."""
        for episode in self.log.records(np.unique(self.index[EPISODE_ID][positions]).tolist()):
            self.log.delete(episode)
            self._links.forget_tail(episode)
            self.episodes -= 1
        before = len(self)
        self._links.drop(positions)
        self.rows.remove(positions)
        self._has_gaps = True
        self._forget_streams()
        self.context.announce()
        return before - len(self)

    def renumbered(self) -> None:
        if self._has_gaps:
            self._links.relink()
            self._forget_streams()
            self._has_gaps = False

    def _forget_streams(self) -> None:
        if "_streams" in vars(self):
            self._streams.forget()

    # Reading by id

    def positions_of(self, ids: Array, skip_missing: bool) -> Array:
        positions = super().positions_of(ids, skip_missing)
        if not skip_missing and not self.drawable()[positions].all():
            raise NotFound(f"A step of {self.entry.name!r} that was asked for has been evicted.")
        steps: Array = positions[self.drawable()[positions]]
        return steps

    def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        windows, lengths = self._windows(self.positions_of(ids, skip_missing), 1)
        return Drawn(self.rows.read(windows.reshape(-1)).pack(), lengths=lengths.tobytes())

    # Sampling

    def candidates(self, request: Sample, allowed: Array | None) -> Array:
        positions = super().candidates(request, allowed)
        starts: Array = positions[self._start_test(request, allowed)(positions)]
        return starts

    def sample(self, request: Sample, allowed: Array | None) -> Drawn:
        draw = self._draw(request, allowed)
        if request.across:
            positions, lengths, widths = self._windows_across(draw.positions, request.steps)
        else:
            positions, lengths = self._windows(draw.positions, request.steps)
            if request.goals:
                positions = np.concatenate([positions, self._goal_frames(draw.positions, request)], axis=1)
        self.count_samples(request, len(draw.positions))
        if located := self.sharing.locate(request, positions := positions.reshape(-1)):
            drawn = draw.with_rows(*located)
        else:
            drawn = draw.with_rows(self.rows.read(positions, sample=request.mapping is None).pack())
        drawn.lengths, drawn.widths = lengths.tobytes(), widths.tobytes() if request.across else b""
        return drawn

    def _draw(self, request: Sample, allowed: Array | None) -> Draw:
        can_start = self._start_test(request, allowed)
        all_can_start = allowed is not None and not request.narrows_starts
        if request.exact and allowed is None:
            allowed = self.index.live()
        try:
            draw = self.sampler.draw(request, allowed, None if all_can_start else can_start)
        except Empty:
            if request.goals and len(self) and not request.filter:
                raise Empty(
                    f"Cannot sample {request.name!r} with hindsight: none of its episodes has ended yet. "
                    "Collect a whole episode first."
                ) from None
            if request.every_step and allowed is not None and len(allowed):
                raise Empty(
                    f"Cannot sample {request.name!r}: steps meet the condition, but no run of {request.steps} does "
                    "throughout. To test only each run's first step, pass every_step=False."
                ) from None
            raise
        draw.population = min(draw.population, len(self))
        return draw

    def _start_test(self, request: Sample, allowed: Array | None) -> Callable[[Array], Array]:
        """A function that says at which positions the request's windows can start."""
        usable, gaps = self.drawable()[: self.index.end], self._links.gaps
        steps = request.steps if request.whole else 1
        if request.across:
            self._streams.catch_up()
            gaps = self._streams.gaps
        if request.every_step and allowed is not None:
            usable, steps = np.zeros(len(usable), bool), request.steps
            usable[allowed] = True
        if request.goals:
            self._goals.catch_up()

        def can_start(positions: Array) -> Array:
            if steps == 1:
                qualifies = usable.take(positions)
            else:
                qualifies = walks.can_follow(positions, steps, gaps, usable, whole=request.whole)
            return qualifies & self._goals.finished(positions) if request.goals else qualifies

        return can_start

    def _windows(self, starts: Array, steps: int) -> tuple[Array, Array]:
        """For each start: the frames of its observation, then itself and the steps that follow. And their number."""
        self._check_size(len(starts) * (steps + self._stack))
        window, lengths = self._links.following(starts, steps)
        return np.concatenate([self._links.frames_before(starts), window], axis=1), lengths

    def _windows_across(self, starts: Array, steps: int) -> tuple[Array, Array, Array]:
        """Like `_windows`, with frames before each step 0 too. So windows differ in width, which it also returns."""
        self._check_size(len(starts) * steps * (self._stack + 1))
        window, lengths = walks.follow(starts, steps, self._streams.gaps)
        wanted = np.zeros((*window.shape, self._stack + 1), bool)
        wanted[..., -1] = np.arange(steps) < lengths[:, None]
        framed = wanted[..., -1] & (self.index[STEP_NUMBER].take(window) == 0)
        framed[:, 0] = True
        wanted[framed] = True
        positions = np.empty(wanted.shape, np.int64)
        positions[..., -1] = window
        positions[framed, :-1] = self._links.frames_before(window[framed])
        return positions[wanted], lengths, wanted.sum(axis=(1, 2))

    def _goal_frames(self, starts: Array, request: Sample) -> Array:
        """For each start, the rows with the frames of the observation that its goal is taken from."""
        assert request.goals is not None
        rng = self.context.rng if request.seed is None else np.random.default_rng([request.seed, 1])
        goals = self._goals.draw(starts, request.goals, rng)
        return np.concatenate([self._links.frames_before(goals)[:, 1:], goals[:, None]], axis=1)

    def _check_size(self, rows: int) -> None:
        if rows > MAX_DRAWS:
            raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} steps. Ask for fewer or shorter ones.")

"""Episodes on a buffer's storage. links.py says what its rows hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import cast

import msgspec
import numpy as np
import sqlalchemy as sa

from replaydb._core.arrays import Array, lowest
from replaydb._core.errors import Empty, InvalidInput, NotFound
from replaydb._core.rows.layout import Rows
from replaydb._features.episodes.engine import walks
from replaydb._features.episodes.engine.cuts import Cut
from replaydb._features.episodes.engine.editor import EpisodeEditor
from replaydb._features.episodes.engine.episode_log import ALONE, RECORD_BYTES, EpisodeLog, Writer, episode_records
from replaydb._features.episodes.engine.goals import Goals
from replaydb._features.episodes.engine.links import EPISODE_ID, IS_STEP, STEP_NUMBER, Links
from replaydb._features.episodes.engine.progress import EPISODE, INTERRUPTED, OPEN, STEP, Progress, Runs, Stretch
from replaydb._features.episodes.engine.streams import Sequels
from replaydb._features.episodes.messages import GoalStrategy, Window
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.protocol import MAX_DRAWS, Append, Drawn, Select, Stats
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.rowset import Derived, Watcher
from replaydb._kernel.select.candidates import Candidates, Narrowed
from replaydb._kernel.selectors import Picked
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


class LiveEpisodes(LiveCollection, Watcher):
    rows_stand_alone = False

    def __init__(self, context: Context, entry: Entry, log: EpisodeLog) -> None:
        super().__init__(context, entry)
        self.episodes = 0
        self.log, self._stack = log, self.settings.frame_stack
        self._links = Links(self.index, self._stack)
        self._has_gaps = False  # rows have been deleted since the index was last compacted
        self._arriving: tuple[Runs, Array] | int  # the rows being appended with their slots, or a stretch's slot

    def _derived(self) -> list[Derived]:
        return [
            Derived(EPISODE_ID, [EPISODE], lambda rows: rows.stored(EPISODE)),
            Derived(STEP_NUMBER, [STEP], lambda rows: rows.stored(STEP)),
        ]

    def _load_own(self, cursor: Cursor) -> None:
        episodes = episode_records
        self._links.load()
        self._find_tails(self.log.open_in(self.entry.id))
        self.episodes = cursor.one(sa.select(sa.func.count()).where(episodes.c.collection == self.entry.id))
        self.rows.watchers.insert(0, self)  # priorities need to know which new rows are steps

    @cached_property
    def _streams(self) -> Sequels:
        return Sequels(self.rows, self.log)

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

    def begin(self, episodes: Array, stream: str, envs: Array | int, holder: Holder) -> None:
        self.episodes += len(episodes)
        self.log.begin(episodes, envs, Writer(self.entry.id, stream, *holder))

    def accept(self, write: Append, rows: Rows, calls: Sequence[int], holder: Holder) -> None:
        if write.pool is not None:
            super().accept(write, rows, calls, holder)  # which refuses them
        elif not len(rows):
            return
        elif write.stream is None:
            self._append_live(self.log.cuts.redirected(rows), holder)
        elif len(calls) == len(write.calls):
            # No writer holds these open. Each begins at the row whose id is the episode's.
            self.begin(np.sort(rows.ids[rows.ids == rows.stored(EPISODE)]), write.stream, ALONE, holder)
            self._append(rows, INTERRUPTED, holder)

    def editor(self) -> EpisodeEditor:
        return EpisodeEditor(self)

    def _append_live(self, rows: Rows, holder: Holder) -> None:
        if (stretch := Stretch.of(rows)) and (slot := self.log.carried_on_by(stretch)) is not None:
            self._arriving = slot
            self.append(rows)
            self.log.advance_one(slot, stretch)
        else:
            self._append(rows, OPEN, holder)

    def _append(self, rows: Rows, unfinished: int, holder: Holder) -> None:
        progress = Progress(rows, unfinished)
        if lowest(slots := self._carried_on(progress, is_live=unfinished == OPEN)) < 0:
            progress = Progress(rows := self._begun_anew(rows, progress, slots < 0, holder), unfinished)
            slots = self.log.find(progress.runs.episodes)
        self._arriving = progress.runs, slots
        self.append(rows)
        self.log.advance(slots, progress)

    def note_cuts(self, slots: Array) -> None:
        """Before these open episodes lose rows that their writers' next steps would follow."""
        log, lasts = self.log, self.index.find_seqs(self.log.tails[slots])
        frames = dict(self._last_frames(lasts[lasts >= 0]))
        columns = (log.at(slots, name).tolist() for name in ("episode", "env", "length"))
        for slot, episode, env, length in zip(slots.tolist(), *columns, strict=True):
            writer = log.writer_at(slot)
            log.cuts.waiting[episode] = Cut(writer.holder, writer.stream, env, length, frames.get(episode))

    def _last_frames(self, lasts: Array) -> Iterator[tuple[int, Rows]]:
        """Each episode with the rows that would begin one from the observation in its last row."""
        layout = self.layout.only({EPISODE, STEP, *(path for path in self.layout.number if path[0] == "obs")})
        for start in range(0, len(lasts), step := max(1, self.rows.chunk_rows() // self._stack)):
            some = lasts[start : start + step]
            rows = self.rows.read(np.union1d(self._links.frames_before(some)[:, 1:], some), admit=False)
            runs, frames = Runs(rows.stored(EPISODE)), rows.conformed(layout)
            yield from zip(runs.episodes.tolist(), map(frames.take, np.split(runs.order, runs.firsts[1:])), strict=True)

    def _begun_anew(self, rows: Rows, progress: Progress, lost: Array, holder: Holder) -> Rows:
        """Give each run that carries on no episode a new one, which has the id of the run's first row."""
        log, runs, parts = self.log, progress.runs, []
        log.interrupt(episodes := runs.episodes[lost])
        log.make_room(len(episodes))
        firsts, skipped = rows.ids[runs.order[runs.firsts[lost]]], (progress.lengths - progress.steps)[lost]
        for episode, first, length in zip(episodes.tolist(), firsts.tolist(), skipped.tolist(), strict=True):
            cut = log.cuts.waiting.pop(episode, None) or Cut(holder, f"after-{episode}", ALONE, length, None)
            self.begin(np.array([first]), cut.stream, cut.env, holder)
            log.cuts.succeed(episode, first, length, holder.client)
            if cut.frames is not None and cut.length == length:
                with suppress(InvalidInput):  # the set was made anew for other observations
                    parts.append(self._with_free_ids(self.conformed(cut.frames)))
        return log.cuts.redirected(Rows.concatenate([*parts, rows]))

    def _with_free_ids(self, frames: Rows) -> Rows:
        """A rewind or a restore may have left the rows that they came from. Shards do neither, and give no ids."""
        if (self.index.find_ids(frames.ids) >= 0).any():
            frames.ids = self.context.ids.reserve(len(frames))[0] + np.arange(len(frames))
        return frames

    def _carried_on(self, progress: Progress, *, is_live: bool) -> Array:
        """The slot of each run's episode, or -1. A live writer's run must start where its episode has got to."""
        log, episodes, before = self.log, progress.runs.episodes, progress.lengths - progress.steps
        if lowest(slots := log.find(episodes)) < 0:
            ended = log.records(episodes[slots < 0])
            if is_live:
                ended = ended.where(ended.table["length"] == before[episodes.searchsorted(ended.table["episode"])])
            if len(ended.table):
                log.reopen(ended)
                self._find_tails(log.find(ended.table["episode"]))
                slots = log.find(episodes)
        if is_live:
            slots[log.at(slots, "length") != before] = -1
        return slots

    def _find_tails(self, slots: Array) -> None:
        if len(slots):
            self.log.tails[slots] = self._links.tails(self.log.at(slots, "episode"))

    def evict_oversized(self, positions: Array) -> None:
        """Nothing: a hole in mid-episode would break the links, and FIFO gets there by itself."""

    def added(self, span: slice) -> None:
        tails = self.log.tails
        if isinstance(self._arriving, int):
            tails[self._arriving] = self._links.add_stretch(span, tails.item(self._arriving))
        else:
            runs, slots = self._arriving
            tails[slots] = self._links.add(span, runs, tails.take(slots))

    def evict(self, positions: Array) -> None:
        orphans = self._links.unlink(positions)
        for watcher in self.rows.watchers:
            watcher.withdrawn(orphans)
        self.evictions.evict(positions, counted=len(orphans))

    def remove_episodes(self, positions: Array) -> int:
        """These are all the rows of some episodes, whose records go too. Returns how many were steps."""
        recorded = self.log.records(np.unique(self.index[EPISODE_ID][positions])).table["episode"]
        slots = self.log.find(recorded)
        self.note_cuts(slots[slots >= 0])
        self.log.delete(recorded)
        self.episodes -= len(recorded)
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

    async def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        windows, lengths = self._windows(self.positions_of(ids, skip_missing), 1)
        return Drawn((await self.rows.fetch(windows.reshape(-1))).pack(), lengths=lengths.tobytes())

    # Sampling

    def check_shape(self, request: Select) -> None:
        if request.selector.sql:
            raise InvalidInput(f"{request.selector.sql[0]} needs a buffer or a search.")
        if not isinstance(request.shape, Window):
            raise InvalidInput(f"{request.name!r} is an episode set, whose steps are sampled with their frames.")

    def narrowed(self, request: Select, among: Candidates) -> Candidates:
        window = cast("Window", request.shape)
        if window.across:
            self._streams.catch_up()
        if request.filter and not window.narrows:  # only steps match
            return among
        return Narrowed(
            among, self._start_test(window, among.listed() if request.filter and window.every_step else None)
        )

    def shaped(self, request: Select, picked: Picked, drawn: Drawn) -> Picked:
        window, starts = cast("Window", request.shape), picked.positions
        if window.across:
            positions, lengths, widths = self._windows_across(starts, window.steps)
            drawn.widths = widths.tobytes()
        else:
            positions, lengths = self._windows(starts, window.steps)
            if window.goals:
                positions = np.concatenate([positions, self._goal_frames(starts, window.goals, request.seed)], axis=1)
        drawn.lengths, picked.positions = lengths.tobytes(), positions.reshape(-1)
        return picked

    async def sampled(self, positions: Array, *, scattered: bool) -> Rows:
        return await self.rows.fetch(positions, scattered=scattered)

    def nothing_to_draw(self, request: Select) -> Empty:
        window, cannot = cast("Window", request.shape), f"Cannot sample {request.name!r}"
        if window.goals and len(self) and not request.filter:
            return Empty(f"{cannot} with hindsight: none of its episodes has ended yet. Collect a whole episode first.")
        if window.every_step and len(self):
            return Empty(
                f"{cannot}: no run of {window.steps} steps matches the filter throughout. Widen it or, to test only "
                "each run's first step, pass every_step=False."
            )
        if window.whole and self.index.count and not request.filter:
            return Empty(f"{request.name!r} holds no run of {window.steps} steps. Ask for shorter ones, or pad=True.")
        return super().nothing_to_draw(request)

    def _start_test(self, window: Window, allowed: Array | None) -> Callable[[Array], Array]:
        """A function that says at which positions the windows can start. Their steps must all be `allowed`."""
        usable = self.drawable()[: self.index.end]
        gaps = self._streams.gaps if window.across else self._links.gaps
        steps = window.steps if window.whole else 1
        if allowed is not None:
            usable, steps = np.zeros(len(usable), bool), window.steps
            usable[allowed] = True
        if window.goals:
            self._goals.catch_up()

        def can_start(positions: Array) -> Array:
            if steps == 1:
                qualifies = usable.take(positions)
            else:
                qualifies = walks.can_follow(positions, steps, gaps, usable, whole=window.whole)
            return qualifies & self._goals.finished(positions) if window.goals else qualifies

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

    def _goal_frames(self, starts: Array, strategy: GoalStrategy, seed: int | None) -> Array:
        """For each start, the rows with the frames of the observation that its goal is taken from."""
        rng = self.context.rng if seed is None else np.random.default_rng([seed, 1])
        goals = self._goals.draw(starts, strategy, rng)
        return np.concatenate([self._links.frames_before(goals)[:, 1:], goals[:, None]], axis=1)

    def _check_size(self, rows: int) -> None:
        if rows > MAX_DRAWS:
            raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} steps. Ask for fewer or shorter ones.")

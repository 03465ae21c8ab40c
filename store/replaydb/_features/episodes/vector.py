"""VectorWriter: the episodes of many environments that step together."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaydb._client.collection import Collection
from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.arrays import NO_POSITIONS, Array, lowest
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells, packing
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS
from replaydb._features.episodes import messages as m
from replaydb._features.episodes.step_fields import (
    by_path,
    check_entries,
    extra_fields,
    learn_columns,
    reward_column,
    transposed,
)
from replaydb._features.episodes.writer import PlainStep, StepWriter
from replaydb._kernel import protocol as p

MOST_ENVS = 2**20

_OWN_PATHS = [spec.path for spec in OWN_FIELDS["episodes"]]
_ALL = slice(None)

Chosen = Array | slice  # the environments that a call is for
Extras = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
Frames = dict[Path, Array]  # (environments, frame_stack, ...)


class VectorWriter(StepWriter):
    """Adds a step of every environment in one call, and stores what a writer for each would.

    Get one from `Episodes.vector_writer`, and use it from one thread. Every argument has a row for each environment,
    also with a `mask`, whose other rows are ignored. An episode that is left unfinished reads as interrupted.

    >>> with db.episodes("walks").vector_writer(3) as writer:
    ...     episodes = writer.reset(np.zeros(3))
    ...     ended = np.array([False, True, False])
    ...     ids = writer.step(np.ones(3, int), np.ones(3), np.ones(3), terminated=ended)
    ...     episodes = writer.reset(np.zeros(3), mask=ended)
    >>> len(db["walks"])
    3
    """

    def __init__(self, episodes: Collection, count: int, stream: str) -> None:
        super().__init__(episodes, stream)
        self._first_stream = f"{stream}-0"
        self._envs = np.arange(count, dtype=np.int32)
        self._open: Array = np.full(count, -1)
        self._steps = np.zeros(count, np.int32)
        self._unmarked = NO_POSITIONS  # episodes left by a `close` that Ctrl-C cut short
        self._frames: Frames = {}  # under `frame_stack`, of each environment's last observation

    def __len__(self) -> int:
        return len(self._envs)

    @property
    def episodes(self) -> Array:
        """The id of each environment's open episode, or -1 where the next call must be `reset`."""
        return self._own_episodes().copy()

    def _own_episodes(self) -> Array:
        if self._client != self._connection.client:
            self._open[:], self._unmarked, self._client = -1, NO_POSITIONS, self._connection.client
        return self._open

    def reset(self, obs: Any, *, mask: Any = None) -> Array:
        """Begin an episode in each environment, and return their ids, with -1 outside the mask.

        Args:
            obs: The first observations: an array, a list, a dict of these or a list of dicts.
            mask: A bool for each environment. Only those where it is true are reset.

        Raises:
            InvalidInput: If a value does not fit its field. No environment is then reset.
        """
        if type(obs) is tuple and len(obs) == 2 and isinstance(obs[1], dict) and not isinstance(obs[0], Mapping):
            raise InvalidInput("reset takes the observations alone. Unpack Gymnasium's pair: obs, info = envs.reset().")
        if not (count := len(envs := self._envs[chosen := self._chosen(mask)])):
            return np.full(len(self), -1)
        plain, frames = self._current_plain(), Frames()
        if plain is None or (rows := plain.first_rows(obs, len(self), chosen)) is None:
            rows, frames = self._first_rows(obs, chosen, count)
        first, depth = self._connection.take_ids(len(rows.records)), len(rows.records) // count
        rows.ids = np.arange(first, first + count * depth)
        episodes = rows.ids[::depth]  # an episode has the id of its first row
        rows.stored(("episode",))[:] = episodes.repeat(depth)
        self._interrupt(chosen)
        try:
            self._open[chosen], self._steps[chosen] = episodes, 0
            self._connection.submit(m.BeginEpisodes(self._set.name, self.stream, episodes.tobytes(), envs.tobytes()))
            self._stage(rows, envs.repeat(depth))
            self._keep(frames, chosen, rows)
        except BaseException:
            self._interrupt(chosen)
            raise
        return self._spread(episodes.copy(), chosen)

    def step(
        self, actions: Any, rewards: Any, next_obs: Any, terminated: Any = False, truncated: Any = False,
        fields: Extras = None, *, mask: Any = None, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Array:  # fmt: skip
        """Add a step to each open episode, all of them or none, and return their ids, with -1 outside the mask.

        Args:
            actions, rewards: What each did, in the forms that `reset` takes, and the one number that it earned.
            next_obs: The observations that they led to. At an episode's end, this is the true final one.
            terminated, truncated: A flag for each environment, or one for all. Either ends the episode.
            fields: A dict of further columns, or a dict for each environment. A None or a masked row is absent.
            mask: A bool for each environment. Only those where it is true take a step.
            timeout: The seconds to wait for a rate limit.

        Raises:
            InvalidInput: If an environment has no open episode, or a value does not fit its field.
            Timeout: If the wait takes too long.
        """
        if not (count := len(episodes := self._own_episodes()[chosen := self._chosen(mask)])):
            return np.full(len(self), -1)
        if lowest(episodes) < 0:
            raise self._not_open(self._envs[chosen][episodes < 0])
        terminated, truncated = self._flags("terminated", terminated), self._flags("truncated", truncated)
        own, frames = (self._open, self._steps, terminated, truncated), Frames()
        if fields is not None or (rows := self._plain_rows(own, actions, rewards, next_obs, chosen)) is None:
            rows, frames = self._checked_rows(own, actions, rewards, next_obs, fields, chosen)
        first = self._connection.take_ids(count)
        rows.ids = np.arange(first, first + count)
        if limited := self._encoder.settings.samples_per_insert:
            self._set._admit(count, timeout)
        try:
            self._stage(rows, self._envs[chosen])
            self._steps[chosen] += 1
            self._keep(frames, chosen, rows)
            if np.count_nonzero(ended := (terminated | truncated)[chosen]):
                self._open[self._envs[chosen][ended]] = -1
        except KeyboardInterrupt:
            self._interrupt(chosen)  # whether the step went in is unknown, so no other may follow it
            raise
        if limited:
            self._connection.push()
        return self._spread(rows.ids, chosen)

    def close(self, *, mask: Any = None) -> None:
        """Mark the open episodes, or those where `mask` is true, as interrupted. The writer can still `reset`."""
        self._interrupt(self._chosen(mask))

    def _step_alone(self, action: Any, reward: Any, next_obs: Any, terminated: bool, truncated: bool) -> bool:
        """With one environment, add a plain step at a single writer's speed. False if it is not plain."""
        plain, connection, episode = self._current_plain(), self._connection, self._own_episodes().item()
        if not plain or episode < 0 or self._encoder.settings.samples_per_insert:
            return False
        step = self._steps.item()
        if not (record := plain.record(episode, step, terminated, truncated, next_obs, action, reward)):
            return False
        ids = connection.take_ids(1).to_bytes(8, "little")
        try:
            connection.stage(self._set.name, plain.layout.key, ids, record, [], None, None, (self._first_stream, None))
            self._steps[0] = step + 1
            if terminated or truncated:
                self._open[0] = -1
        except KeyboardInterrupt:
            self.close()
            raise
        return True

    # Packing

    def _current_plain(self) -> PlainStep | None:
        return self._plain if self._encoder.current().description is self._plain_for else None

    def _first_rows(self, obs: Any, chosen: Chosen, count: int) -> tuple[Rows, Frames]:
        depth, columns, frames = self._encoder.settings.frame_stack, self._columns("obs", "obs", obs, chosen), Frames()
        if depth > 1:
            frames = self._split(columns)
            columns = {path: stacks.reshape(count * depth, *stacks.shape[2:]) for path, stacks in frames.items()}
        offsets = np.arange(count * depth)
        own = {("episode",): offsets, ("step",): (offsets % depth - depth).astype(np.int32)}
        return self._encoder.columns(own | columns, len(offsets), learn_columns), frames

    def _plain_rows(
        self, own: tuple[Array, ...], actions: Any, rewards: Any, next_obs: Any, chosen: Chosen
    ) -> Rows | None:
        """If the step is like the last one, and needs no converting."""
        if (plain := self._current_plain()) is None or (
            records := plain.records(own, next_obs, actions, rewards)
        ) is None:
            return None
        return plain.rows(records if isinstance(chosen, slice) else records.take(chosen))

    def _checked_rows(
        self, own: tuple[Array, ...], actions: Any, rewards: Any, next_obs: Any, fields: Extras,
        chosen: Chosen,
    ) -> tuple[Rows, Frames]:  # fmt: skip
        encoder = self._encoder.current()
        observed, frames = self._columns("next_obs", "obs", next_obs, chosen), {}
        if encoder.settings.frame_stack > 1:
            frames = self._split(observed)
            self._stacking.check_all_moved_on({path: held[chosen] for path, held in self._frames.items()}, frames)
            observed = {path: stacks[:, -1] for path, stacks in frames.items()}
        columns = {path: column[chosen] for path, column in zip(_OWN_PATHS, own, strict=True)} | observed
        columns |= self._columns("actions", "action", actions, chosen)
        columns["reward",] = self._rewards(rewards)[chosen]
        if fields is not None:
            columns |= self._extras(fields, chosen)
        rows = encoder.columns(columns, len(columns["reward",]), learn_columns)
        is_plain = not frames and len(self) * rows.layout.most_bytes <= p.MAX_BATCH_BYTES
        self._plain, self._plain_for = PlainStep.of(rows.layout) if is_plain else None, encoder.description
        return rows, frames

    def _columns(self, argument: str, field: str, given: Any, chosen: Chosen) -> Values:
        check_entries(argument, columns := self._rows_of(argument, by_path(argument, field, given), chosen))
        return columns

    def _extras(self, fields: Any, chosen: Chosen) -> Values:
        """A column that is all masked makes no field, as a None from each writer would not."""
        json_paths = self._encoder.json_paths
        if isinstance(fields, list | tuple):
            given = transposed([extra_fields(each, json_paths) for each in fields])
        else:
            given = extra_fields(fields, json_paths)
        return {
            path: values
            for path, values in self._rows_of("fields", given, chosen).items()
            if not (isinstance(values, np.ma.MaskedArray) and np.ma.getmaskarray(values).all())
        }

    def _rows_of(self, argument: str, given: Values, chosen: Chosen) -> Values:
        columns, length = packing.columns_of(given)
        if columns and length != len(self):
            raise InvalidInput(
                f"{argument} must have a row for each of the {len(self):,} environments, also with a mask; "
                f"got {length:,}."
            )
        if isinstance(chosen, slice):
            return columns
        return {
            path: values[chosen] if isinstance(values, np.ndarray) else [values[env] for env in chosen.tolist()]
            for path, values in columns.items()
        }

    def _rewards(self, rewards: Any) -> Array:
        if (column := cells.as_numbers("reward", rewards)).shape not in ((len(self),), (len(self), 1)):
            raise InvalidInput(
                f"rewards must be one number for each of the {len(self):,} environments; got shape {column.shape}. "
                "Put the parts of a reward in fields=."
            )
        return reward_column(column)

    def _flags(self, name: str, given: Any) -> Array:
        if type(given) is np.ndarray and given.dtype == bool and given.shape == self._envs.shape:
            return given
        if type(given) is bool:
            return np.full(len(self), given)
        flags = cells.as_numbers(name, given)
        if flags.shape not in ((), (len(self),), (len(self), 1)) or (flags != (flags > 0)).any():
            raise InvalidType(
                f"{name} must be True or False for each of the {len(self):,} environments; got "
                f"{arguments.brief(given)}."
            )
        return np.broadcast_to(flags.reshape(-1) > 0, len(self))

    def _chosen(self, mask: Any) -> Chosen:
        if mask is None:
            return _ALL
        (envs,) = self._flags("mask", mask).nonzero()
        return _ALL if len(envs) == len(self) else envs

    def _not_open(self, envs: Array) -> InvalidInput:
        others = f", nor have {len(envs) - 1:,} others" * (len(envs) > 1)
        return InvalidInput(
            f"Stream {f'{self.stream}-{envs[0]}'!r} has no open episode{others}. Call reset(obs) first, and "
            "reset(obs, mask=ended) after an end, or leave those out with step(mask=)."
        )

    # Frame stacks

    def _split(self, observations: Values) -> Frames:
        frames = self._stacking.frames
        return {path: frames(path, cells.as_numbers(".".join(path), stacks)) for path, stacks in observations.items()}

    def _keep(self, frames: Frames, chosen: Chosen, rows: Rows) -> None:
        for path, stacks in frames.items():
            if path not in self._frames:
                dtype = rows.layout.specs[rows.layout.number[path]].read_dtype
                self._frames[path] = np.zeros((len(self), *stacks.shape[1:]), dtype)
            self._frames[path][chosen] = stacks

    # Sending

    def _stage(self, rows: Rows, envs: Array) -> None:
        records: Any = rows.records.reshape(-1).data  # nothing else has them, so the sender's thread makes the copy
        blobs, streams = [blob.tolist() for blob in rows.blobs], (self._first_stream, envs)
        self._connection.stage(self._set.name, rows.layout.key, rows.ids.tobytes(), records, blobs, None, None, streams)

    def _spread(self, ids: Array, chosen: Chosen) -> Array:
        if isinstance(chosen, slice):
            return ids
        spread = np.full(len(self), -1)
        spread[chosen] = ids
        return spread

    def _interrupt(self, chosen: Chosen) -> None:
        episodes = self._own_episodes()[chosen]
        if len(episodes := episodes[episodes >= 0]):
            self._unmarked = np.concatenate([self._unmarked, episodes])
        self._open[chosen] = -1
        if len(self._unmarked):
            self._connection.submit(m.InterruptEpisodes(self._set.name, self._unmarked.tobytes()))
        self._unmarked = NO_POSITIONS

    def __reduce__(self) -> tuple[Any, ...]:
        return VectorWriter, (self._set, len(self), self.stream)

    def __repr__(self) -> str:
        return f"<VectorWriter {self.stream!r} of {len(self):,} environments of {self._set.name!r}>"

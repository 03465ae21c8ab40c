"""EpisodeWriter: one stream of episodes."""

import functools
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

import numpy as np

from replaydb._client.collection import Collection
from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import Error, InvalidInput
from replaydb._core.rows import cells, packing
from replaydb._core.rows.fields import Spec, flatten
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS
from replaydb._features.episodes import messages as m
from replaydb._features.episodes.frames import Stacking
from replaydb._features.episodes.step_fields import compressed_if_image, extra_fields
from replaydb._kernel import protocol as p

_Row = tuple[Layout, bytes, list[list[bytes]]]
_REWARD_CODES = {"float32": "f", "float64": "d"}
_ABSENT_FROM_FRAMES = np.array([False, False, True, True, False, True, True])  # all but episode, step and obs


class PlainStep:
    """For a set whose steps have one array as the observation, one as the action, a reward and nothing else."""

    def __init__(self, layout: Layout) -> None:
        *_, obs, action, reward = layout.specs
        self.layout = layout
        self._forms = self._obs, self._action, _ = [
            (np.dtype(spec.dtype), spec.shape) for spec in (obs, action, reward)
        ]
        absent = "x" * len(layout.specs)
        self._pack = struct.Struct(f"<qi??{obs.nbytes}s{action.nbytes}s{_REWARD_CODES[reward.dtype]}{absent}").pack

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(layout: Layout) -> "PlainStep | None":
        own, others = layout.specs[:4], layout.specs[4:]
        if own != OWN_FIELDS["episodes"] or [spec.path for spec in others] != [("obs",), ("action",), ("reward",)]:
            return None
        plain = not layout.variable and others[2].dtype in _REWARD_CODES and not others[2].shape
        return PlainStep(layout) if plain and all(spec.dtype == spec.read_dtype for spec in others) else None

    def record(
        self, episode: int, step: int, terminated: bool, truncated: bool, obs: Any, action: Any, reward: Any
    ) -> bytes | None:
        """None unless every value already has its field's type and shape."""
        if (
            type(obs) is np.ndarray
            and (obs.dtype, obs.shape) == self._obs
            and (type(action) is np.ndarray or isinstance(action, np.number))
            and (action.dtype, action.shape) == self._action
            and (type(reward) is float or type(reward) is np.float32)
        ):
            try:
                return self._pack(episode, step, terminated, truncated, obs.tobytes(), action.tobytes(), reward)
            except (struct.error, OverflowError):
                pass
        return None

    def records(self, own: tuple[Array, ...], obs: Any, actions: Any, rewards: Any) -> Array | None:
        """The same for columns. `own` has those of the store's own fields."""
        count = len(own[0])
        for column, (dtype, shape) in zip((obs, actions, rewards), self._forms, strict=True):
            if type(column) is not np.ndarray or column.dtype != dtype or column.shape != (count, *shape):
                return None
        records = np.empty(count, self.layout.dtype)
        for name, column in zip(self.layout.dtype.names or (), (*own, obs, actions, rewards, False), strict=True):
            records[name] = column
        return records

    def first_rows(self, obs: Any, count: int, chosen: Array | slice) -> Rows | None:
        """Those that begin episodes in the chosen of so many environments, with no ids yet."""
        if type(obs) is not np.ndarray or obs.dtype != self._obs[0] or obs.shape != (count, *self._obs[1]):
            return None
        records = np.zeros(len(obs := obs[chosen]), self.layout.dtype)
        records["f1"], records["f4"], records["absent"] = -1, obs, _ABSENT_FROM_FRAMES
        return self.rows(records)

    def rows(self, records: Array) -> Rows:
        return Rows(self.layout, NO_POSITIONS, records.view(np.uint8).reshape(len(records), -1), [])


class StepWriter:
    """What the writers for one environment and for many have in common."""

    def __init__(self, episodes: Collection, stream: str) -> None:
        self.stream = stream
        self._set, self._connection, self._encoder = episodes, episodes._connection, episodes._encoder
        self._client = self._connection.client  # that began the open episodes, which a fork does not inherit
        self._plain: PlainStep | None = None
        self._plain_for: p.Description | None = None  # the fields and settings that it suits

    def close(self) -> None:
        raise NotImplementedError

    @property
    def _stacking(self) -> Stacking:
        settings = self._encoder.current().settings
        return Stacking(settings.frame_stack, settings.stack_axis)

    def __del__(self) -> None:
        """The collector may run in any thread and under any lock, and `close` only leaves a write for the sender."""
        with suppress(Error):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


class EpisodeWriter(StepWriter):
    """Adds one environment's episodes, step by step. Get one from `Episodes.writer`, and use it from one thread.

    An episode that is left unfinished, by `reset`, `close` or the end of the writer, reads as interrupted.

    >>> with db.episodes("walks").writer() as writer:
    ...     episode = writer.reset(obs=0.0)
    ...     step_id = writer.step(action=1, reward=0.5, next_obs=1.0, terminated=True)
    """

    def __init__(self, episodes: Collection, stream: str) -> None:
        super().__init__(episodes, stream)
        self._episode: int | None = None
        self._unmarked: int | None = None  # left by a `close` that Ctrl-C cut short
        self._steps = 0
        self._frames: list[Values] = []

    @property
    def episode(self) -> int | None:
        """The id of the open episode, or None if the next call must be `reset`."""
        return self._episode if self._client == self._connection.client else None

    def reset(self, obs: Any) -> int:
        """Begin an episode with its first observation, `obs`, and return the episode's id.

        An observation is an array, a number, text, bytes or a dict of these. One that does not fit the stored
        ones raises InvalidInput.
        """
        if type(obs) is tuple and len(obs) == 2 and isinstance(obs[1], dict):
            raise InvalidInput("reset takes the observation alone. Unpack Gymnasium's pair: obs, info = env.reset().")
        frames = self._stacking.split(_observation("obs", obs))
        first_id = self._connection.take_ids(len(frames))
        rows = [
            self._encoder.row({("episode",): first_id, ("step",): number - len(frames)} | frame, _learn)
            for number, frame in enumerate(frames)
        ]
        self.close()
        self._episode, self._client, self._steps, self._frames = first_id, self._connection.client, 0, frames
        try:
            self._connection.submit(m.BeginEpisodes(self._set.name, self.stream, first_id.to_bytes(8, "little")))
            for number, row in enumerate(rows):
                self._stage(first_id + number, *row)
        except BaseException:
            self.close()
            raise
        return first_id

    def step(
        self, action: Any, reward: Any, next_obs: Any, terminated: bool = False, truncated: bool = False,
        fields: Mapping[str, Any] | None = None, *, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> int:  # fmt: skip
        """Add a step to the open episode, and return the step's id. It commits within a second.

        Args:
            action, reward: What was done, and the one number that it earned.
            next_obs: The observation that it led to. At an episode's end, this is the true final one.
            terminated, truncated: Gymnasium's two flags. Either ends the episode.
            fields: A dict of further values for this step.
            timeout: The seconds to wait for a rate limit.

        Raises:
            InvalidInput: If no episode is open, or a value does not fit its field.
            Timeout: If the wait takes too long.
        """
        if (episode := self.episode) is None:
            raise InvalidInput(f"Stream {self.stream!r} has no open episode. Call reset(obs) before step().")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = arguments.flag("terminated", terminated), arguments.flag("truncated", truncated)
        plain, frames = self._plain, self._frames
        as_before = fields is None and self._encoder.current().description is self._plain_for
        if (
            plain
            and as_before
            and (record := plain.record(episode, self._steps, terminated, truncated, next_obs, action, reward))
        ):
            row: _Row = plain.layout, record, []
        else:
            row, frames = self._checked(episode, action, reward, next_obs, terminated, truncated, fields)
        row_id = self._connection.take_ids(1)
        if limited := self._encoder.settings.samples_per_insert:
            self._set._admit(1, timeout)
        try:
            self._stage(row_id, *row)
            self._steps, self._frames = self._steps + 1, frames
        except KeyboardInterrupt:
            self.close()  # whether the step went in is unknown, so no other may follow it
            raise
        if terminated or truncated:
            self._episode = None
        if limited:
            self._connection.push()
        return row_id

    def _checked(
        self, episode: int, action: Any, reward: Any, next_obs: Any, terminated: bool, truncated: bool,
        fields: Mapping[str, Any] | None,
    ) -> tuple[_Row, list[Values]]:  # fmt: skip
        """Any step as a row, and the frames of its observation."""
        frames = [_observation("next_obs", next_obs)]
        if is_stacked := self._encoder.settings.frame_stack > 1:
            frames = self._stacking.split(frames[0])
            self._stacking.check_follows(self._frames, frames)
        values: Values = {
            ("episode",): episode,
            ("step",): self._steps,
            ("terminated",): terminated,
            ("truncated",): truncated,
            **frames[-1],
            **_observation("action", action, "action"),
            ("reward",): _reward(reward),
        }
        if fields is not None:
            values |= extra_fields(fields, self._encoder.json_paths)
        row = self._pack(values)
        fits = self._encoder.settings.budget is None or row[0].most_bytes <= self._encoder.settings.budget
        self._plain = PlainStep.of(row[0]) if fits and not is_stacked else None
        self._plain_for = self._encoder.description
        return row, frames

    def _pack(self, values: Values) -> _Row:
        encoder = self._encoder.current()
        layout, budget = encoder.packer.layout, encoder.settings.budget
        if not layout.variable and (budget is None or layout.most_bytes <= budget):  # so no size needs checking
            try:
                return layout, *encoder.packer.pack_row(values)
            except cells.Outgrown:
                pass
        return encoder.row(values, _learn)

    def _stage(self, row_id: int, layout: Layout, record: bytes, blobs: list[list[bytes]]) -> None:
        ids = row_id.to_bytes(8, "little")
        self._connection.stage(self._set.name, layout.key, ids, record, blobs, None, None, (self.stream, None))

    def close(self) -> None:
        """Mark the open episode, if there is one, as interrupted. The writer can still `reset`."""
        if (episode := self.episode) is not None:
            self._episode, self._unmarked = None, episode
        if self._unmarked is not None and self._client == self._connection.client:
            self._connection.submit(m.InterruptEpisodes(self._set.name, self._unmarked.to_bytes(8, "little")))
        self._unmarked = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeWriter, (self._set, self.stream)

    def __repr__(self) -> str:
        return f"<EpisodeWriter {self.stream!r} of {self._set.name!r}>"


def _observation(argument: str, value: Any, field: str = "obs") -> Values:
    if type(value) is np.ndarray:
        return {(field,): value}
    values = {path: inner for path, inner in flatten({field: value}) if packing.or_none(inner) is not None}
    if not values:
        raise InvalidInput(f"{argument} must be an array, a number, text, bytes or a dict of these; got {value!r}.")
    return values


def _reward(reward: Any) -> Any:
    if type(reward) is float or type(reward) is np.float32:
        return reward
    number = cells.as_numbers("reward", reward)
    if number.size != 1:
        raise InvalidInput(f"reward must be one number; got shape {number.shape}. Put its parts in fields=.")
    return number.reshape(()) if number.dtype == np.float32 else float(number.item())


def _learn(values: Values) -> Iterator[Spec]:
    return map(compressed_if_image, packing.learn_row(values))

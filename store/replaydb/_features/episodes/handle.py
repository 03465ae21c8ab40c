"""Episodes: trajectories from many streams, sampled as transitions or sequences."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import msgspec

from replaydb._client.batch import Batch
from replaydb._client.editing import Editable
from replaydb._client.params import Params
from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.errors import InvalidType
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.packing import Values
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.episodes import messages as m
from replaydb._features.episodes.frames import Stacking
from replaydb._features.episodes.hindsight import Hindsight, check_goal_fields
from replaydb._features.episodes.step_fields import compressed_if_image
from replaydb._features.episodes.vector import MOST_ENVS, VectorWriter
from replaydb._features.episodes.whole import pack_episode
from replaydb._features.episodes.windows import Windows
from replaydb._features.episodes.writer import EpisodeWriter
from replaydb._kernel import protocol as p

_LONGEST = 2**20


class Episodes(Editable):
    """Trajectories from any number of environments. Get one from `Store.episodes`.

    Its rows are steps, and the oldest are evicted first. Nothing that it returns crosses a gap left by eviction
    or, unless asked to, the edge of an episode.

    >>> walks = db.episodes("walks", capacity=1000)
    >>> episode = walks.add_episode(obs=[0.0, 0.5, 1.0], actions=[1, 1], rewards=[0.0, 1.0])
    >>> batch = walks.sample(32)
    >>> len(walks), (batch["next_obs"] - batch["obs"]).tolist()[:2]
    (2, [0.5, 0.5])
    """

    def writer(self, stream: str = "default") -> EpisodeWriter:
        """Make an `EpisodeWriter`, which adds one environment's steps one by one. `stream` names it in SQL.

        >>> writers = [db.episodes("walks").writer(f"env-{n}") for n in range(4)]
        """
        return EpisodeWriter(self, arguments.label("stream", stream))

    def vector_writer(self, n: int, *, stream: str = "env") -> VectorWriter:
        """Make a `VectorWriter`, which adds a step of `n` environments in one call.

        Their streams are named `stream` with "-0", "-1" and so on.

        >>> writer = db.episodes("walks").vector_writer(4096)
        """
        count = arguments.whole("n", n, 1, MOST_ENVS)
        arguments.label("stream", f"{arguments.label('stream', stream)}-{count - 1}")
        return VectorWriter(self, count, stream)

    def add_episode(
        self, obs: Any, actions: Any, rewards: Any, *, terminated: Any = None, truncated: Any = None,
        fields: Mapping[str, Any] | None = None, stream: str = "default", timeout: float | None = DEFAULT_TIMEOUT,
        state: Fields = None,
    ) -> int:  # fmt: skip
        """Add a whole episode of T steps, all of it or nothing, and return its id.

        >>> walks = db.episodes("walks")
        >>> episode = walks.add_episode(np.zeros((101, 4)), np.zeros(100, int), np.ones(100), truncated=True)

        Args:
            obs: T + 1 observations, ending with the final one: an array, a list, a dict of these or a list of dicts.
            actions, rewards: The T values of each, in the same forms.
            terminated, truncated: Whether it reached a terminal state, and whether it was cut short. One that is
                omitted is the opposite of the other, and with both omitted it terminated. With both false, it is
                interrupted.
            fields: A dict of further columns, with T values each.
            stream: The name of the environment that it came from.
            timeout: The seconds to wait for a rate limit.
            state: Entries of `db.state` to set in the same commit, which the call then waits for.

        Raises:
            InvalidInput: If the lengths disagree, or a value does not fit its field.
            Timeout: If the wait takes too long.
        """
        stream, connection = arguments.label("stream", stream), self._connection
        values = None if state is None else encoded_state(state)
        rows, steps = pack_episode(self._encoder.current(), obs, actions, rewards, terminated, truncated, fields)
        episode = connection.take_ids(len(rows))
        rows.ids += episode
        rows.stored(("episode",))[:] = episode
        self._admit(steps, timeout)
        packed = rows.pack()
        if values is None:
            connection.stage(self.name, packed.layout, packed.ids, packed.records, packed.blobs, stream)
        else:
            connection.call(p.WithState(p.Append(self.name, packed, [len(packed)], stream=stream), values))
        if self._encoder.settings.samples_per_insert:
            connection.push()
        return episode

    def sample(
        self, n: int, *, n_step: int = 1, gamma: float = 0.99, rng: Rng = None, prioritized: bool = False,
        beta: float = 0.4, replace: bool = True, where: str | None = None, params: Params = None,
        every_step: bool = True, hindsight: Hindsight | None = None, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Batch:  # fmt: skip
        """Draw `n` transitions, each over the k <= `n_step` steps that its episode has from there.

        `reward` is their sum, discounted by `gamma`, and `discount` is gamma ** k, terminated or not. `next_obs`,
        `terminated` and `truncated` are those of the last step, and everything else is of the first.

        >>> walks = db.episodes("walks")
        >>> episode = walks.add_episode(obs=[0, 1, 2, 3], actions=[1, 1, 1], rewards=[1.0, 1.0, 1.0])
        >>> batch = walks.sample(1, n_step=3, gamma=0.5, where="step = 0", every_step=False)
        >>> batch["reward"], batch["next_obs"]
        (array([1.75]), array([3]))

        Args:
            where, params: A SQL condition that all k steps must meet.
            every_step: If false, only the first step must meet it.
            hindsight: A `Hindsight`, which replaces some of the goals. Only episodes that have ended are then drawn.
            rng, prioritized, beta, replace, timeout: As in `Buffer.sample`.

        Raises:
            Empty: If there is no step to draw.
            Timeout: If the wait for `min_size` or a rate limit takes too long.
        """
        steps, gamma = arguments.whole("n_step", n_step, 1, _LONGEST), arguments.number("gamma", gamma, 0, 1)
        request = self._sample_request(n, rng, prioritized, beta, replace, where, params)
        request.shape = m.Window(steps, every_step=_every_step(every_step, request, steps))
        if hindsight is None:
            return self._windows(self._draw(request, timeout), steps).transitions(gamma)
        if not isinstance(hindsight, Hindsight):
            raise InvalidType(f"hindsight must be a replaydb.Hindsight(reward_fn); got {arguments.brief(hindsight)}.")
        return self._with_goals(request, hindsight.strategy, timeout).transitions(gamma, hindsight)

    def _with_goals(self, request: p.Select, strategy: m.GoalStrategy, timeout: float | None) -> Windows:
        request.shape = window = msgspec.structs.replace(cast("m.Window", request.shape or m.Window()), goals=strategy)
        drawn = self._draw(request, timeout)
        check_goal_fields(self.name, drawn.rows)
        return self._windows(drawn, window.steps)

    def sequences(
        self, n: int, length: int, rng: Rng = None, prioritized: bool = False, beta: float = 0.4, *,
        pad: bool = False, across: bool = False, replace: bool = True, where: str | None = None,
        params: Params = None, every_step: bool = True, timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Batch:  # fmt: skip
        """Draw `n` runs of `length` consecutive steps, as columns shaped (n, length, ...).

        `batch.step_ids` has the id of every step. `batch.ids` and priorities go by each run's first step.

        >>> walks = db.episodes("walks")
        >>> episodes = [walks.add_episode(obs=[0, 1, 2], actions=[1, 1], rewards=[0.0, 1.0]) for _ in range(2)]
        >>> walks.sequences(1, 4, across=True)["is_first"]
        array([[ True, False,  True, False]])

        Args:
            pad: Whether a run may start at any step. What it lacks is zeros, and false in `batch.present("reward")`.
            across: Whether a run goes on into the next episode of its stream. `is_first` marks each episode's step 0.
            where, params: A SQL condition that all the steps must meet.
            every_step: If false, only the first step must meet it.
            rng, prioritized, beta, replace, timeout: As in `Buffer.sample`.

        Raises:
            Empty: If there is no run of that length.
            Timeout: If the wait for `min_size` or a rate limit takes too long.
        """
        length = arguments.whole("length", length, 1, _LONGEST)
        request = self._sample_request(n, rng, prioritized, beta, replace, where, params)
        whole, across = not arguments.flag("pad", pad), arguments.flag("across", across)
        request.shape = m.Window(length, whole, across, _every_step(every_step, request, length))
        return self._windows(self._draw(request, timeout), length).sequences(across)

    def _learn_columns(self, columns: Values) -> Iterable[Spec]:
        return map(compressed_if_image, super()._learn_columns(columns))

    def _batch(self, drawn: p.Drawn) -> Batch:
        return self._windows(drawn, 1).transitions(None)

    def _windows(self, drawn: p.Drawn, steps: int) -> Windows:
        settings = self._encoder.current().settings
        return Windows(drawn, Stacking(settings.frame_stack, settings.stack_axis), steps)


def _every_step(every_step: bool, request: p.Select, steps: int) -> bool:
    return arguments.flag("every_step", every_step) and request.filter is not None and steps > 1

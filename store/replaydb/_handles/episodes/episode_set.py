"""Episodes: trajectories from many streams, sampled as transitions or sequences."""

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._handles.batch import Batch
from replaydb._handles.collection import Collection
from replaydb._handles.episodes.frames import Stacking
from replaydb._handles.episodes.windows import Windows
from replaydb._handles.episodes.writer import EpisodeWriter
from replaydb._handles.params import Params
from replaydb._handles.waiting import DEFAULT_TIMEOUT

_LONGEST = 2**20


class Episodes(Collection):
    """Get one from `Store.episodes`. Its rows are steps, and the oldest are evicted first.

    Nothing that it returns crosses the edge of an episode or a gap left by eviction.
    """

    def writer(self, stream: str = "default") -> EpisodeWriter:
        """A writer for one environment. `stream` labels its episodes in SQL."""
        return EpisodeWriter(self, arguments.label("stream", stream))

    def sample(
        self, n: int, n_step: int = 1, gamma: float = 0.99, rng: Rng = None, prioritized: bool = False,
        beta: float = 0.4, *, replace: bool = True, where: str | None = None, params: Params = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Batch:  # fmt: skip
        """Draw `n` transitions, each over the k <= `n_step` steps that its episode has from there.

        `reward` is their discounted sum and `discount` is gamma ** k, terminated or not. `next_obs`,
        `terminated` and `truncated` are those of the last step, and everything else is of the first.
        The other options are those of `Buffer.sample`.
        """
        steps, gamma = arguments.whole("n_step", n_step, 1, _LONGEST), arguments.number("gamma", gamma, 0, 1)
        request = self._sample_request(n, rng, prioritized, beta, replace, where, params)
        request.steps = steps
        return self._windows(self._draw(request, timeout), steps).transitions(gamma)

    def sequences(
        self, n: int, length: int, rng: Rng = None, prioritized: bool = False, beta: float = 0.4, *,
        pad: bool = False, replace: bool = True, where: str | None = None, params: Params = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Batch:  # fmt: skip
        """Draw `n` runs of `length` consecutive steps, shaped (n, length, ...).

        With `pad`, a run may start at any step: what its episode lacks is zeros, and false in
        `batch.present("reward")`. Ids, priorities and `where` go by each run's first step.
        """
        length = arguments.whole("length", length, 1, _LONGEST)
        request = self._sample_request(n, rng, prioritized, beta, replace, where, params)
        request.steps, request.whole = length, not arguments.flag("pad", pad)
        return self._windows(self._draw(request, timeout), length).sequences()

    def _batch(self, drawn: p.Drawn) -> Batch:
        return self._windows(drawn, 1).transitions(None)

    def _windows(self, drawn: p.Drawn, steps: int) -> Windows:
        settings = self._encoder.current().settings
        return Windows(drawn, Stacking(settings.frame_stack, settings.stack_axis), steps)

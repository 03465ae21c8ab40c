"""Mixture: one batch from several collections, in exact shares."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from replaydb._client.batch import Batch
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.priorities import priorities_for
from replaydb._core.rows import cells
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Layout, Packed
from replaydb._features.buffers.handle import Buffer
from replaydb._features.episodes.handle import Episodes
from replaydb._kernel.protocol import MAX_DRAWS, Drawn

Source = Buffer | Episodes


class Mixture:
    """Draws from several buffers or episode sets, in one store or several, as one batch.

    A batch has each source's rows together, in the order of the sources, and `batch.sources` numbers them. Each
    column has a dtype that holds the values of all. Threads may share a mixture, and it may be pickled.

    >>> offline, online = db.buffer("offline"), db.buffer("online")
    >>> ids = offline.extend({"x": [0]}), online.extend({"x": [0.5]})
    >>> batch = replaydb.Mixture([(offline, 0.25), (online, 0.75)]).sample(4)
    >>> batch["x"], batch.sources
    (array([0. , 0.5, 0.5, 0.5]), array([0, 1, 1, 1]))

    Args:
        sources: Pairs of a collection and its share. Shares are divided by their sum, and one of 0 is never read.
        fields: The names of the only fields to return. By default all, and every source must have the same.

    Raises:
        InvalidInput: If a field is missing from a source, or has another shape or kind there. A source that is still
            empty is checked when it is drawn from.
    """

    def __init__(self, sources: Iterable[tuple[Source, float]], *, fields: Iterable[str] | None = None) -> None:
        pairs = _pairs(sources)
        shares = np.array([arguments.number(f"The share of {source.name!r}", share, 0) for source, share in pairs])
        if not shares.any():
            raise InvalidInput("A mixture needs at least one source whose share is above 0.")
        shares /= shares.max()  # whose sum cannot overflow
        self.sources, self.shares = tuple(source for source, _ in pairs), tuple((shares / shares.sum()).tolist())
        self._fields = None if fields is None else arguments.field_names("fields", fields)
        self._used: list[int] = np.flatnonzero(shares).tolist()
        self._agreed: tuple[object, bytes] = None, b""  # the layouts that were last found to agree, and the common one
        self._origins: dict[int, Array] = {}  # by the identity of each living batch's ids
        self._check({number: self.sources[number].get([]) for number in self._used if len(self.sources[number])})

    def sample(self, n: int, *, rng: Rng = None, **options: Any) -> Batch:
        """Draw `n` rows. Each source gives its share of them, rounded up or down at random so that the mean is exact.

        Args:
            rng: A seed or a numpy Generator.
            options: Those of the sources' own `sample`, such as `n_step`, `prioritized` or `where`. They go to all.

        Raises:
            Empty: If a source has no row to draw. The others never make up for it.
        """
        if options.get("groups"):
            raise InvalidInput("A mixture's shares count rows, so it cannot draw groups.")
        return self._mixed("sample", n, rng, options)

    def sequences(self, n: int, length: int, *, rng: Rng = None, **options: Any) -> Batch:
        """Draw `n` runs of `length` steps from episode sets in the same way, with `rng` and the `options` of theirs."""
        return self._mixed("sequences", n, rng, options | {"length": length})

    def set_priorities(self, ids: Batch | ArrayLike, priorities: ArrayLike, *, sources: ArrayLike | None = None) -> int:
        """Give each priority to the source that its row came from, and return how many of the rows were held.

        Args:
            ids: A batch of this mixture, or its `ids`.
            priorities: As in `Buffer.set_priorities`.
            sources: Each id's entry of `batch.sources`. Stores use the same ids, so across several this is needed
                for a copy or a part of `batch.ids`.
        """
        if isinstance(ids, Batch):
            sources, ids = ids.sources if sources is None else sources, ids.ids
        sources = self._origins.get(id(ids)) if sources is None else sources
        ids = arguments.id_array(ids, any_shape=True)
        values, count = priorities_for(ids, priorities).reshape(ids.shape), len(self.sources)
        if sources is None:
            if len({source._connection.address.location for source in self.sources}) > 1:
                raise InvalidInput(
                    "These ids could be of any of the mixture's stores. Pass the batch itself, or sources= with each "
                    "id's entry of batch.sources."
                )
            return sum(source.set_priorities(ids, values) for source in {s.name: s for s in self.sources}.values())
        numbers = np.asarray(sources)
        if not ids.ndim or numbers.shape != ids.shape[:1] or not np.isin(numbers, range(count)).all():
            raise InvalidInput(f"sources must be a number from 0 to {count - 1} for each id, as batch.sources is.")
        return sum(
            source.set_priorities(ids[own], values[own])
            for number, source in enumerate(self.sources)
            if (own := numbers == number).any()
        )

    # Drawing

    def _mixed(self, method: str, n: int, rng: Rng, options: dict[str, Any]) -> Batch:
        n, generator = arguments.whole("n", n, 0, MAX_DRAWS), None if rng is None else arguments.generator(rng)
        counts = self._counts(n, generator)
        draws = {number: _method(self.sources[number], method, options) for number in self._used}
        parts = {number: draw(counts[number], rng=generator, **options) for number, draw in draws.items()}
        parts = {number: part for number, part in parts.items() if len(part) or len(self.sources[number])} or parts
        batches, (agreed, common) = list(parts.values()), self._agreed
        if (layouts := [method, *map(_layout_key, batches)]) != agreed:
            self._check(parts, is_drawn=True)
            self._agreed = layouts, (common := _common_layout(batches, self._paths(batches[0])).key)
        columns = {path: _joined(path, batches) for path in self._paths(batches[0])}
        ids = np.concatenate([part.ids for part in batches])
        drawn = self._chances(parts, options.get("beta", 0.4), common)
        batch = Batch(columns, ids, lambda path: np.concatenate([part._absent(path) for part in batches]), drawn)
        batch.sources = self._origins[id(ids)] = np.repeat(list(parts), [len(part) for part in batches])
        weakref.finalize(ids, self._origins.pop, id(ids))
        if method == "sequences":
            batch.step_ids = np.concatenate([part.step_ids for part in batches])
        return batch

    def _counts(self, n: int, rng: np.random.Generator | None) -> list[int]:
        """Systematic sampling: n evenly spaced points, with a random start, fall on the shares laid end to end."""
        ends = (np.cumsum((0, *self.shares)) * n).round(6)
        if (ends != np.floor(ends)).any():
            ends = np.minimum(np.floor(ends + (rng or np.random.default_rng()).random()), n)
        counts: list[int] = np.diff(ends).astype(int).tolist()
        return counts

    def _chances(self, parts: dict[int, Batch], beta: float, layout: bytes) -> Drawn:
        """Each source divides its weights by its own largest, which would tilt the shares. So one divisor serves."""
        batches = list(parts.values())
        drawn = Drawn(Packed(layout, b"", b"", []), sum(part.population for part in batches))
        drawn.probabilities = b"".join([(self.shares[n] * part.probabilities).tobytes() for n, part in parts.items()])
        if any(part._drawn and part._drawn.weights for part in batches):
            divisors = np.array([_divisor(part, beta) for part in batches])
            scales = divisors / divisors.max()
            drawn.weights = b"".join([(b.weights * scale).tobytes() for b, scale in zip(batches, scales, strict=True)])
        return drawn

    # Agreement

    def _paths(self, batch: Batch) -> list[Path]:
        return [path for path in batch._raw if self._fields is None or path[0] in self._fields]

    def _check(self, parts: dict[int, Batch], *, is_drawn: bool = False) -> None:
        """Only a drawn batch has every field, since a draw works some out."""
        forms = {number: {path: _form(part, path) for path in self._paths(part)} for number, part in parts.items()}
        for number, theirs in forms.items():
            if is_drawn and (missing := set(self._fields or ()) - {path[0] for path in theirs}):
                raise InvalidInput(f"{self._named(number)} has no field {min(missing)!r}. Take it out of fields=.")
            first, ours = next(iter(forms.items()))
            if differing := [path for path in ours | theirs if ours.get(path) != theirs.get(path)]:
                found = "; ".join(
                    f"{'.'.join(path)!r} is {ours.get(path, 'missing')} in the one and "
                    f"{theirs.get(path, 'missing')} in the other"
                    for path in differing[:8]
                )
                raise InvalidInput(
                    f"The fields of {self._named(first)} and {self._named(number)} do not agree: {found}. To draw only "
                    "the fields that do, name them with Mixture(..., fields=[...])."
                )

    def _named(self, number: int) -> str:
        source = self.sources[number]
        return f"{source.name!r} in {source._connection.address.location}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_origins": {}}

    def __repr__(self) -> str:
        parts = (f"{share:.3g} of {source.name!r}" for source, share in zip(self.sources, self.shares, strict=True))
        return f"<Mixture: {', '.join(parts)}>"


def _pairs(given: Any) -> list[tuple[Source, Any]]:
    entries = given.items() if isinstance(given, dict) else given
    pairs = list(entries) if isinstance(entries, Iterable) and not isinstance(entries, Source) else [entries]
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Source)):
            raise InvalidType(
                "sources must be pairs of a buffer or an episode set and its share, as in "
                f"[(offline, 0.5), (online, 0.5)]; got {arguments.brief(pair)}."
            )
    return pairs


def _method(source: Source, name: str, options: dict[str, Any]) -> Callable[..., Batch]:
    if not hasattr(source, name):
        raise InvalidInput(f"{source.name!r} is a buffer, and only an episode set has {name}.")
    if unknown := options.keys() - _options_of(getattr(type(source), name)):
        kind = type(source).__name__
        raise InvalidType(f"{source.name!r} cannot be drawn with {min(unknown)}=, which {kind}.{name} does not take.")
    method: Callable[..., Batch] = getattr(source, name)
    return method


@functools.cache
def _options_of(method: Callable[..., Batch]) -> frozenset[str]:
    return frozenset(inspect.signature(method).parameters) - {"self", "n"}


def _layout_key(batch: Batch) -> bytes:
    assert batch._drawn is not None
    return batch._drawn.rows.layout


def _common_layout(batches: list[Batch], paths: list[Path]) -> Layout:
    """Of those of these columns that are stored fields."""
    specs, common = [batch._specs() for batch in batches], []
    for path in paths:
        if all(path in theirs for theirs in specs):
            spec = replace(specs[0][path], path=path)
            if len({theirs[path].dtype for theirs in specs}) > 1:
                spec = replace(spec, dtype=np.result_type(*(theirs[path].read_dtype for theirs in specs)).name)
            common.append(spec)
    return Layout.of(common)


def _form(batch: Batch, path: Path) -> str:
    """In words, what must be the same in every source. Numbers may differ in dtype."""
    if (column := batch._raw[path]).dtype != object:
        return f"numbers of shape {column.shape[1 if batch.step_ids is None else 2 :]}"
    return f"numbers of shape {spec.shape}" if (spec := batch._specs()[path]).numeric else spec.dtype


def _joined(path: Path, batches: list[Batch]) -> Array:
    columns = [batch._raw[path] for batch in batches]
    is_ragged = columns[0].dtype == object
    dtypes = (
        {batch._specs()[path].read_dtype for batch in batches} if is_ragged else {column.dtype for column in columns}
    )
    if len(dtypes) == 1:
        return np.concatenate(columns)
    fit = functools.partial(cells.fit, Spec(path, np.result_type(*dtypes).name))
    if is_ragged:
        return np.concatenate([objects(list(map(fit, column.flat))).reshape(column.shape) for column in columns])
    return np.concatenate(list(map(fit, columns)))


def _divisor(batch: Batch, beta: float) -> float:
    """What the source divided (N P(i)) ** -beta by."""
    if not len(batch):
        return 1.0
    row = (weights := batch.weights).argmax()
    with np.errstate(all="ignore"):
        divisor = float((batch.population * batch.probabilities[row]) ** -beta / weights[row])
    return divisor if 0 < divisor < np.inf else 1.0

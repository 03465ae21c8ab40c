"""Importing a file of transitions into an episode set."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Rows
from replaydb._features.episodes.frames import Stacking
from replaydb._files.chunk import Chunk
from replaydb._files.steps.numbering import Numbering, Numbers
from replaydb._files.steps.transitions import EARLIER, EPISODE, STEP, TERMINATED, TRUNCATED, Transitions
from replaydb._kernel import protocol as p
from replaydb._store.transfer import provenance
from replaydb._store.transfer.import_fields import FieldPlan
from replaydb._store.transfer.imported import Progress
from replaydb._store.transfer.importing import PART_ROWS, Import, Receipt, SpooledPart


class EpisodeImport(Import):
    """An episode may span any number of parts. It reads as interrupted until the part with its end is applied."""

    kind = "episodes"

    def _prepare(self, score: str | None, action: str | None) -> None:
        source, stored = self._source, self._stored
        if stored and stored.kind != "episodes":
            raise InvalidInput(f"{self._name!r} is a {stored.kind}, not an episode set. Use another name.")
        if score or action or "goal" in self._changes or self._changes.get("evict", "fifo") != "fifo":
            raise InvalidInput("An episode set has no --score, --action or --goal, and evicts only by fifo.")
        self._transitions = Transitions(source, self._options.ends)
        if source.origin and not stored:
            self._changes |= {"frame_stack": source.origin.frame_stack, "stack_axis": source.origin.stack_axis}
        settings = self._settings()
        self._stacking = Stacking(settings.frame_stack, settings.stack_axis)
        self._most_ids = source.rows * (1 + settings.frame_stack)
        columns = list(map(self._as_stored, self._transitions.fields))
        self._plan = FieldPlan(source, columns, "episodes", settings, self._held())

    def _as_stored(self, field: Spec) -> Spec:
        if self._stacking.depth == 1 or field.path[0] != "obs":
            return field
        if field.holds_objects:
            raise InvalidInput(f"{field.name!r} is {field.describe()}, which cannot be a stack of frames.")
        stacks = np.zeros((0, *field.fixed_shape), field.read_dtype)
        return replace(field, shape=self._stacking.frames(field.path, stacks).shape[2:])

    def _writes(self, receipt: Receipt, progress: Progress) -> Iterator[SpooledPart]:
        transitions, next_id = self._transitions, receipt.first
        stream = self._source.label.encode(errors="backslashreplace").decode()
        numbering = Numbering(transitions.observed, next_id, self._stacking.depth)
        for chunk in transitions:
            rows = self._rows(chunk, numbering.number(chunk))
            rows.ids = next_id + np.arange(len(rows))
            next_id += len(rows)
            self._sent += len(chunk)
            for start in range(0, len(rows), PART_ROWS):
                part = rows.between(start, start + PART_ROWS).pack()
                yield p.Append(self._name, part, [len(part)], stream=stream)
            progress(self._sent, self._source.rows)
        if self._source.about and self._sent:
            yield provenance.saving(self._name, receipt.first, self._source.about)
        self._episodes = numbering.episodes
        self._notes += transitions.notes
        if numbering.breaks:
            self._notes.append(
                f"in {numbering.breaks:,} places a step does not follow from the one before, although no flag "
                "ended that; a new episode begins at each"
            )

    def _rows(self, chunk: Chunk, numbers: Numbers) -> Rows:
        """A row for each step, and before an episode's first, one for each frame of its first observation."""
        depth, begins = self._stacking.depth, numbers.begins
        widths = 1 + depth * begins
        of_steps, count = widths.cumsum() - 1, int(widths.sum())
        stored = Chunk({})
        for field in self._transitions.fields:
            path, earlier = field.path, (EARLIER, *field.path)
            values, leading = self._split(chunk, path, begins)
            column, present = np.zeros((count, *values.shape[1:]), values.dtype), np.zeros(count, bool)
            column[of_steps], present[of_steps] = values, chunk.has(path)
            if leading is not None:
                before = of_steps[begins, None] + np.arange(-leading.shape[1], 0)
                column[before], present[before] = leading, chunk.has(earlier)[begins, None]
            stored.put(path, column, present)
        distances = of_steps.repeat(widths) - np.arange(count)
        own: dict[Path, Any] = {
            EPISODE: numbers.episodes.repeat(widths),
            STEP: numbers.steps.repeat(widths) - distances,
        }
        for flag in TERMINATED, TRUNCATED:
            own[flag] = np.ma.array(chunk.columns[flag].repeat(widths), mask=distances > 0)
        return self._plan.pack(stored, count, own)

    def _split(self, chunk: Chunk, path: Path, begins: Array) -> tuple[Array, Array | None]:
        """A field's values for the steps' rows and, if it has any, for the rows that lead each episode."""
        values, earlier = chunk.columns[path], chunk.columns.get((EARLIER, *path))
        if earlier is None:
            return values, None
        if self._stacking.depth == 1 or path[0] != "obs":
            return values, earlier[begins, None]
        before, after = self._stacking.frames(path, earlier), self._stacking.frames(path, values)
        self._stacking.check_all_follow(before, after)
        return after[:, -1], before[begins]

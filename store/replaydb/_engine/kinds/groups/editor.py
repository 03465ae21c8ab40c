"""Deleting from a buffer with `group_by`, where a row takes its group with it."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._engine.kinds.edits import Editor
from replaydb._engine.kinds.groups.collection import LiveGroups


class GroupEditor(Editor[LiveGroups]):
    def _doomed(self, ids: Array) -> Array:
        return np.concatenate([NO_POSITIONS, *self._collection.members.around(super()._doomed(ids))])

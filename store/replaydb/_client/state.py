"""State: what a run needs to resume."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from replaydb._client import display
from replaydb._core.arguments import label
from replaydb._core.errors import NotFound
from replaydb._core.state_codec import decode_value, encoded_state
from replaydb._kernel import protocol as p
from replaydb._transport import process_hooks
from replaydb._transport.interface import Address, Connection


class State(MutableMapping[str, Any]):
    """`db.state`: a durable dict for what a run needs to resume.

    Keys are text. Values are JSON-like values, bytes, tuples, numpy arrays and Generators, and PyTorch's tensors
    and state dicts, which come back on the CPU. Anything else raises InvalidType. An assignment returns after its
    commit. A read returns a copy, so assign a changed value again.

    >>> db.state["step"] = db.state.get("step", 0) + 1
    >>> db.state["step"]
    1
    """

    def __init__(self, connection: Connection, scope: str = p.USER_STATE) -> None:
        self._connection, self._scope = connection, scope

    def __getitem__(self, key: str) -> Any:
        if (value := self._connection.call(p.GetState(self._scope, label("A state key", key)))) is None:
            raise NotFound(f"db.state has no key {key!r}. Use db.state.get(key, default) on a first run.")
        return decode_value(value)

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        self[key]
        self._connection.call(p.SetState(self._scope, {key: None}))

    def update(self, other: Any = (), /, **named: Any) -> None:
        """Set the keys of `other` and those that are `named`, in one commit, so that a crash keeps all or none.

        >>> db.state.update(step=10, rng=np.random.default_rng(0))
        """
        self._connection.call(p.SetState(self._scope, encoded_state(dict(other, **named))))

    def __iter__(self) -> Iterator[str]:
        return iter(self._connection.call(p.ListState(self._scope)).items)

    def __len__(self) -> int:
        return len(self._connection.call(p.ListState(self._scope)).items)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._connection.address, self._scope)

    def __repr__(self) -> str:
        return f"<State of {self._connection.address.location}>"

    def _repr_html_(self) -> str | None:
        values = (
            "SELECT key, coalesce(value::VARCHAR, format('({:,} bytes)', bytes)) AS value FROM meta.state ORDER BY key"
        )
        return display.page(lambda: display.queried(self._connection, "db.state", values)) or None


def _restore(address: Address, scope: str) -> State:
    return State(process_hooks.connection_for(address), scope)

"""The store as a whole: its state, SQL, bulk transactions and the care of its file."""

from typing import Any

from replaydb._core.state_codec import Fields, encoded_state
from replaydb._kernel.protocol.base import AnyMessage, Command, Count, Message, Request, Seconds, T, Texts, Token

IMPORT_STATE = "imports"  # the scope of the files that collections have had. A key is a JSON list, with the name first
MOST_CHECKPOINTS = 10_000


class Page(Message):
    """Part of a query's result, as an Arrow IPC stream."""

    arrow: bytes
    more: bool


class Flush(Request[None]):
    slow = True


class Goodbye(Request[None]):
    slow = True

    def patience(self) -> float:
        return 0  # nothing is at stake


class Check(Request[Texts]):
    slow = True


class Backup(Request[None]):
    slow = True
    destination: str
    checkpoint: str | None = None


class Restore(Command[None]):
    call = "restore()"
    once = True
    source: str
    names: list[str] | None


class MakeCheckpoint(Command[None]):
    call = "checkpoint()"
    once = True
    checkpoint: str
    keep: Count | None = None


class DropCheckpoint(Command[None]):
    call = "drop_checkpoint()"
    once = True
    checkpoint: str


class CheckpointList(Message):
    items: list[tuple[str, int, int]]  # each one's name, time and bytes


class ListCheckpoints(Request[CheckpointList]):
    call = "checkpoints()"
    slow = True


class Rewind(Command[None]):
    call = "rewind()"
    once = True
    checkpoint: str
    names: list[str] | None
    keeps_later: bool = False  # if there are later checkpoints, the named collections are restored from a copy


class TakeIn(Command[int]):
    """Add the collection `source` of other stores to `name`. The answer is the first of the ids that it gave out."""

    call = "importing a store"
    once = True
    name: str
    source: str
    files: dict[str, str]  # for each store's path, that of a copy which is closed and of the current format
    receipts: dict[str, bytes]  # for the state's scope of imports
    settings: dict[str, Any]
    shrink: bool
    again: bool
    conflicts: str | None


class Compact(Command[None]):
    pass


class GetState(Request[bytes | None]):
    slow = True
    scope: str
    key: str


class ListState(Request[Texts]):
    slow = True
    scope: str


class SetState(Command[None]):
    once = True
    scope: str
    values: dict[str, bytes | None]  # None deletes


class WithState(Command[Any]):
    """A write, or a request that is carried out `once`, and entries of `db.state`, in one durable commit."""

    call = "state= on this call"
    once = True
    change: AnyMessage
    state: dict[str, bytes | None]

    @staticmethod
    def around(request: Request[T], state: Fields) -> Request[T]:
        return request if state is None else WithState(request, encoded_state(state))


class Query(Request[Page]):
    slow = True
    token: Token
    sql: str
    params: list[Any] | dict[str, Any] | None
    tables: dict[str, bytes]
    timeout: Seconds
    spill_limit: Count | None = None

    def patience(self) -> float:
        return self.timeout


class NextPage(Request[Page]):
    slow = True
    token: Token


class Cancel(Request[None]):
    """Stop a query, or forget a result or a spool. With no token, stop the client's filters."""

    slow = True
    token: Token | None = None

    def patience(self) -> float:
        return 0  # its caller has already waited


class Spool(Command[None]):
    """Set a change aside, unapplied, as part `number` of one transaction.

    A first part may hold a `lock` by name until its transaction is taken or cancelled, or its client has gone.
    It raises Busy while another has that lock.
    """

    token: Token
    number: Count
    change: AnyMessage
    lock: str | None = None


class ApplySpool(Command[None]):
    once = True
    token: Token
    count: Count

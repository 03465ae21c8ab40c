"""Every error the package raises."""


class Error(Exception):
    """Base of all replaydb errors."""


class InvalidInput(Error, ValueError):
    """An argument, setting or value was refused, and nothing was written."""


class InvalidType(InvalidInput, TypeError):
    """An argument or value is of a type that cannot be used."""


class NotFound(Error, KeyError):
    """No collection, row, field or state key goes by that name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would print the message's repr


class Empty(Error, ValueError):
    """There is nothing to sample."""


class Timeout(Error, TimeoutError):
    """A wait or a query reached its time limit."""


class ClaimLost(Error):
    """The claim or lease has ended, so its result was not recorded."""


class GaveUp(Error):
    """Too many workers died while evaluating this action."""


class QueryFailed(Error, ValueError):
    """SQL was invalid, not allowed, or cancelled to let writers through."""


class AccessDenied(Error, PermissionError):
    """The handle is read-only, or a token, certificate or file permission is wrong."""


class FileMissing(Error, FileNotFoundError):
    """A file or its folder does not exist."""


class BadFile(Error):
    """The file is not a store that this release can open."""


class Busy(Error):
    """Another process holds the file."""


class StorageFailed(Error, OSError):
    """A commit failed, as on a full disk. What was committed before is whole."""


class Displaced(StorageFailed, BadFile):
    """The store's file or a log was deleted, moved or replaced while it was open."""


class ConnectionFailed(Error, ConnectionError):
    """The owner or server could not be started or reached."""


class Closed(Error, ValueError):
    """The store is closed, or cannot be used from this process."""

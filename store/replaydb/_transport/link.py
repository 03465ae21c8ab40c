"""What a session needs of a transport."""

from typing import Protocol

from replaydb._kernel.protocol import Envelope, Hello, Reply

TICK_SECONDS = 0.25  # silence is counted in ticks, since the clock also runs while this process is itself suspended


class LinkDown(Exception):
    """The engine went away, before or after carrying the envelope out. Sending it again is safe."""

    def __init__(self, reason: str, *, unreached: bool = False) -> None:
        super().__init__(reason)
        self.unreached = unreached  # no connection was made, so the request cannot be what killed the engine


class Link(Protocol):
    """Carries envelopes to one engine, connecting when it must. Many threads may use it at once."""

    silence_limit: float | None  # known once connected

    def exchange(self, hello: Hello, envelope: Envelope, patience: float) -> Reply:
        """It raises Timeout if the engine's process is found stopped after `patience` seconds of silence.

        The reply to an envelope that is `unanswered` means nothing.
        """

    def is_connected(self) -> bool:
        """Whether the engine that answered last is still there, as far as can be told without asking it."""

    def close(self) -> None:
        """Let go of everything. A later exchange connects again."""

    def forget(self) -> None:
        """In a forked child: drop what belongs to the parent, without disturbing it."""

"""A running request, as its caller sees it."""

import asyncio
import time
from collections.abc import AsyncIterator

from warmpod_proto.runtime.errors import ApiError
from warmpod_worker.engine.sequence import Sequence
from warmpod_worker.text import TextStream


class Generation:
    """The engine never waits for a caller: output is kept here until it is read, and `max_tokens` bounds it."""

    def __init__(self, sequence: Sequence, text: TextStream) -> None:
        self.sequence = sequence
        self.arrived_at = time.monotonic()
        self._text = text
        self._unread: list[str] = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    @property
    def hit_stop_string(self) -> bool:
        return self._text.stopped

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def on_token(self) -> None:
        """Takes in the sequence's newest token."""
        piece = "" if self.sequence.finish_reason == "stop" else self._text.push(self.sequence.tokens[-1])
        if self.sequence.finish_reason:
            piece += self._text.finish()
        self._unread.append(piece)
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[tuple[list[str], bool]]:
        """Yields the text of each token that came since the last time, and whether that was all."""
        done = False
        while not done:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            unread, self._unread, done = self._unread, [], self.sequence.finish_reason is not None
            yield unread, done

    async def text(self) -> str:
        return "".join([piece async for pieces, _ in self.pieces() for piece in pieces])

"""Turns a stream of tokens into a stream of text."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # What a decoder makes of a character whose last bytes are still to come.


class TextStream:
    """Gives only text that no later token can change: whole characters, and nothing that may begin a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], context: Sequence[int] = (), stops: Sequence[str] = ()
    ) -> None:
        """`context` is the prompt's end. Some tokenizers drop a leading space from a token that comes first."""
        self.stopped = False
        self.stop_string: str | None = None
        self._decode = decode
        self._stops = stops
        before = decode(context)
        self._window, self._given = ([], 0) if _UNFINISHED in before else (list(context), len(before))
        self._context_length = len(self._window)
        self._held = ""

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_UNFINISHED)[self._given :]
        self._given += len(new)
        if new and not text.endswith(_UNFINISHED):
            del self._window[: self._context_length]
            self._context_length, self._given = len(self._window), len(self._decode(self._window))
        return self._release(new)

    def finish(self) -> str:
        """The text that was still held back."""
        if self.stopped:
            return ""
        text = self._release(self._decode(self._window)[self._given :])
        return text + self._held

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            at, self.stop_string = min(found)
            return text[:at]
        cut = next((at for at in range(len(text)) if self._may_begin_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

"""Which streamed answers pass through the picker, where the gateway leaves that to it.

The protocol sends all of a body or none of it, and each token costs the picker a gRPC message both ways.
"""

from warmpod_proto.runtime.rpc import Context

MODE_OVERRIDE = "x-warmpod-mode-override"
"""The gRPC metadata by which a gateway says so. Nothing in the protocol tells whether it allows overrides."""

# So many streams of 50 tokens a second take about 4% of a core.
_STREAMS = 4


def allows_overrides(call: Context) -> bool:
    return any(key == MODE_OVERRIDE and value == "true" for key, value in call.invocation_metadata() or ())


class StreamSample:
    """A few streams at a time: all of them under a light load, and enough to check predictions under a heavy one."""

    def __init__(self) -> None:
        self._streams: set[object] = set()

    def join(self, stream: object) -> bool:
        if len(self._streams) < _STREAMS:
            self._streams.add(stream)
        return stream in self._streams

    def leave(self, stream: object) -> None:
        self._streams.discard(stream)

"""OpenTelemetry spans. Off, and never imported, unless an endpoint is set."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, NamedTuple, Self
from urllib.parse import urlsplit

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.settings import Settings

if TYPE_CHECKING:
    from opentelemetry import trace

_EXPORT_SECONDS = 3
_current: ContextVar["Span | RemoteSpan | None"] = ContextVar("span", default=None)


@dataclass(frozen=True, kw_only=True)
class TracingSettings(Settings):
    otlp_endpoint: Annotated[
        str | None, "Send spans to this OTLP/HTTP collector, such as http://127.0.0.1:4318. Needs the otel extra."
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.otlp_endpoint is not None and not self.otlp_endpoint.startswith(("http://", "https://")):
            raise UsageError(f"--otlp-endpoint takes an http:// or https:// URL, not {self.otlp_endpoint!r}")


class Span:
    """As a context manager it is the current span, and ends on exit."""

    def __init__(self, tracer: "trace.Tracer", span: "trace.Span") -> None:
        self._tracer = tracer
        self._span = span

    def __enter__(self) -> Self:
        self._previous = _current.set(self)
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _current.reset(self._previous)
        # The type alone: a message could quote a prompt.
        self.end(failure.__name__ if failure else None)

    @property
    def traceparent(self) -> str:
        """The header that makes the next hop's span a child of this one."""
        context = self._span.get_span_context()
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def child(self, name: str) -> "Span":
        from opentelemetry.trace import set_span_in_context

        return Span(self._tracer, self._tracer.start_span(name, set_span_in_context(self._span)))

    def set(self, **attributes: str | float | None) -> None:
        """Sets `warmpod.<name>` for each value that is not None."""
        self._span.set_attributes({f"warmpod.{name}": value for name, value in attributes.items() if value is not None})

    def end(self, error: str | None = None, seconds_ago: float = 0.0) -> None:
        from opentelemetry.trace import StatusCode

        if self._span.is_recording():
            if error:
                self._span.set_status(StatusCode.ERROR, error)
            self._span.end(time.time_ns() - int(seconds_ago * 1e9))


class Tracer:
    def __init__(self, tracer: "trace.Tracer") -> None:
        self._tracer = tracer

    def start(self, name: str, traceparent: str | None = None, tracestate: str | None = None) -> Span:
        """The span of a request that this process serves. A missing or malformed `traceparent` starts a new trace."""
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        headers = {"traceparent": traceparent or "", "tracestate": tracestate or ""}
        parent = TraceContextTextMapPropagator().extract(headers)
        return Span(self._tracer, self._tracer.start_span(name, parent, SpanKind.SERVER))


class RemoteSpan(NamedTuple):
    traceparent: str


def current_span() -> Span | RemoteSpan | None:
    return _current.get()


def continue_trace(traceparent: str) -> None:
    """Makes another process's span the current one of this task."""
    _current.set(RemoteSpan(traceparent))


@contextmanager
def tracing(settings: TracingSettings, service: str) -> Iterator[Tracer | None]:
    """Exports in a thread, from a bounded queue. The `OTEL_*` variables set sampling, headers and the service name."""
    if settings.otlp_endpoint is None:
        yield None
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import SpanLimits, TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise UsageError('--otlp-endpoint needs the otel extra: run pip install ".[otel]" in a clone') from None
    url = settings.otlp_endpoint.rstrip("/")
    url += "" if urlsplit(url).path else "/v1/traces"
    resource = Resource.create({"service.name": service, "service.version": version("warmpod")})
    provider = TracerProvider(
        resource=resource.merge(OTELResourceDetector().detect()),
        span_limits=SpanLimits(max_attribute_length=256),
        shutdown_on_exit=False,
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_SECONDS)))
    try:
        yield Tracer(provider.get_tracer("warmpod"))
    finally:
        provider.shutdown()

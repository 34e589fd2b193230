"""`warmpod indexer`."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from prometheus_client import CollectorRegistry, ProcessCollector

from warmpod_indexer.api.grpc import serve_grpc
from warmpod_indexer.api.http import admin_app, serve_admin
from warmpod_indexer.api.scoring import Scoring
from warmpod_indexer.fleet.fleet import Fleet
from warmpod_indexer.indexer import Indexer
from warmpod_indexer.settings import IndexerSettings
from warmpod_indexer.tokens.tokenizers import Tokenizers
from warmpod_proto.runtime.port_security import PortSecurity
from warmpod_proto.runtime.reloader import Reloader
from warmpod_proto.runtime.tasks import BackgroundTasks
from warmpod_proto.runtime.tracing import tracing

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve(settings: IndexerSettings, reloader: Reloader[IndexerSettings] | None = None) -> AsyncIterator[Indexer]:
    registry, reloader = CollectorRegistry(), reloader or Reloader(settings)
    registry.register(reloader)
    security = PortSecurity(settings, reloader)
    ProcessCollector(registry=registry)
    async with AsyncExitStack() as stack:
        tracer = stack.enter_context(tracing(settings, "warmpod-indexer"))
        fleet = Fleet(settings, registry, reloader)
        indexer = await stack.enter_async_context(Indexer(settings, fleet, registry))
        tokenizers = await stack.enter_async_context(Tokenizers(settings, fleet, registry))
        await stack.enter_async_context(fleet)
        scoring = Scoring(settings, indexer, tokenizers, fleet)
        app = admin_app(settings, security, scoring, registry, tracer=tracer)
        # HTTP comes last, so that once /healthz answers, every port does.
        await stack.enter_async_context(
            serve_grpc(settings, security, settings.grpc, scoring, indexer, registry, tracer)
        )
        await stack.enter_async_context(serve_admin(app, settings.http, "--http", security))
        (await stack.enter_async_context(BackgroundTasks())).start(reloader.run())
        scheme = "https" if settings.tls_cert_file else "http"
        log.info("scoring on %s://%s and, over gRPC, on %s", scheme, settings.http, settings.grpc)
        if not (settings.pod or settings.events or settings.selector or settings.dns):
            log.warning("no pod can be heard: name some with --pod, --selector or --dns, or bind --events for them")
        yield indexer

"""The HTTP plumbing that every component's listeners share."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler

from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.errors import ApiError, UsageError
from warmpod_proto.runtime.logs import ThrottledLog

_log = ThrottledLog(__name__)


def _hide_malformed_requests(record: logging.LogRecord) -> bool:
    """aiohttp's traceback quotes the request's bytes, which may hold a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if not isinstance(error, HttpProcessingError | web.RequestPayloadError):
        return True
    _log.warning("refused a request that is not valid HTTP (%s)", type(error).__name__)
    return False


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def stream_response(request: web.BaseRequest, headers: Mapping[str, str], status: int = 200) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers=headers)
    if request.version < HttpVersion11:
        response.force_close()  # With no chunks, only that ends the answer, and aiohttp would honour keep-alive.
    return response


def error_response(error: ApiError, path: str = "") -> web.Response:
    return json_response(error.body(path), error.status, error.headers)


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answers an `ApiError`, and aiohttp's own refusals, in the API's error shape."""
    try:
        return await handler(request)
    except ApiError as error:
        return error_response(error, request.path)
    except web.HTTPError as error:
        return error_response(ApiError(error.status, error.text or error.reason), request.path)


def cannot_listen(address: object, flag: str, error_number: int | None, fallback: str = "") -> UsageError:
    cause = os.strerror(error_number).lower() if error_number and error_number > 0 else fallback
    return UsageError(f"cannot listen on {address}: {cause}. Choose another address with {flag}.")


async def check_free(address: Address, flag: str) -> None:
    """Raises `UsageError` if anything listens there, even a server that would share the port."""
    try:
        loop = asyncio.get_running_loop()
        (await loop.create_server(asyncio.Protocol, address.host, address.port)).close()
    except OSError as error:
        raise cannot_listen(address, flag, error.errno, str(error)) from None


@asynccontextmanager
async def listening(
    app: web.Application | web.Server,
    address: Address,
    flag: str,
    *,
    tls: ssl.SSLContext | None = None,
    drain_seconds: float = 2.0,
    shares_port: bool = False,
) -> AsyncIterator[web.BaseRunner]:
    """Serves `app`. A client's disconnect cancels its handler; on exit, running handlers get `drain_seconds`."""
    logging.getLogger("aiohttp.server").addFilter(_hide_malformed_requests)
    # aiohttp waits out its timeout twice before it cancels a handler.
    runner: web.BaseRunner
    if isinstance(app, web.Server):
        runner = web.ServerRunner(app, shutdown_timeout=drain_seconds / 2)
    else:
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=drain_seconds / 2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner, address.host, address.port, ssl_context=tls, backlog=2048, reuse_port=shares_port
            ).start()
        except OSError as error:
            raise cannot_listen(address, flag, error.errno, str(error)) from None
        yield runner
    finally:
        await runner.cleanup()

"""The connection to Redis or Valkey, which indexers and routers share. It is never on the request path."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote, urlsplit

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import ClientTls, read_password
from warmpod_proto.runtime.settings import Settings

if TYPE_CHECKING:
    from redis.asyncio import Redis

_TIMEOUT_SECONDS = 2.0
_CHECK_SECONDS = 0.5
_ONE_SERVER = "--redis takes one server. Redis Cluster and Sentinel are not supported: name a standalone primary"


@dataclass(frozen=True, kw_only=True)
class RedisSettings(Settings):
    redis: Annotated[
        str | None, "Redis or Valkey for checkpoints and shared load: redis://H:P, or rediss:// for TLS."
    ] = None
    redis_password_file: Annotated[Path | None, "File that holds its password, if the URL does not.", "read once"] = (
        None
    )
    redis_ca_file: Annotated[
        Path | None, "PEM authorities to trust for rediss://. Default: the system's.", "read once"
    ] = None
    redis_prefix: Annotated[str, "Starts every Redis key. Fleets that share a server each need their own."] = "warmpod"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.redis is None:
            if self.redis_password_file or self.redis_ca_file:
                raise UsageError("--redis-password-file and --redis-ca-file need --redis")
            return
        if re.match(r"[\w+-]*(cluster|sentinel)[\w+-]*://", self.redis, re.IGNORECASE):
            raise UsageError(_ONE_SERVER)
        try:
            url = urlsplit(self.redis)
            valid = url.scheme == "unix" or (url.scheme in ("redis", "rediss") and url.hostname and url.port != 0)
        except ValueError:
            valid = False
        if not valid:  # The URL is not repeated, since it may hold a password.
            raise UsageError("--redis takes redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix://PATH")
        if self.redis_ca_file and url.scheme != "rediss":
            raise UsageError("--redis-ca-file needs a rediss:// URL")

    def redis_key(self, *parts: object) -> str:
        """Parts are escaped, so that none can pass for two, or for a pattern."""
        return ":".join(quote(str(part), safe="") for part in (self.redis_prefix, *parts))


def redis_errors() -> tuple[type[Exception], ...]:
    """What a call can raise when the server is slow, down or not Redis at all."""
    from redis.exceptions import RedisError

    return RedisError, OSError, ValueError


def describe_error(error: BaseException) -> str:
    from redis.exceptions import AuthenticationError

    if isinstance(error, AuthenticationError):
        return "its password is missing or wrong. Give it with --redis-password-file"
    return str(error) or type(error).__name__


def connect(settings: RedisSettings) -> "Redis":
    """A client that connects on first use, gives up quickly and never retries. Close it with `aclose()`."""
    from redis.asyncio import Redis
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff

    assert settings.redis is not None
    options: dict[str, Any] = {}
    if password := read_password(settings.redis_password_file, "--redis-password-file"):
        options["password"] = password
    if settings.redis_ca_file:
        ClientTls(ca_file=settings.redis_ca_file).http()  # Refuses a bad file now, by name.
        options["ssl_ca_certs"] = str(settings.redis_ca_file)
    try:
        client: Redis = Redis.from_url(
            settings.redis,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]  # Checks the URL's options.
    except (ValueError, TypeError) as error:
        raise UsageError(f"--redis has an option that cannot be used: {error}") from None
    return client


async def refuse_cluster_and_sentinel(client: "Redis") -> None:
    """Raises `UsageError` for a server that cannot hold every key. One that does not answer is not waited for."""
    try:
        async with asyncio.timeout(_CHECK_SECONDS):
            info = await client.info("server")
            mode = info.get("redis_mode") or info.get("server_mode")  # The second is Valkey's.
            # A cluster with one shard holds every key, and so works.
            if mode == "sentinel" or (mode == "cluster" and not await _has_one_shard(client)):
                raise UsageError(f"{_ONE_SERVER}. This one is in {mode} mode")
    except redis_errors():
        return


async def _has_one_shard(client: "Redis") -> bool:
    info = await client.execute_command("CLUSTER INFO")  # type: ignore[no-untyped-call]
    return (info["cluster_state"], str(info["cluster_size"])) == ("ok", "1")

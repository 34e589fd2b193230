"""What the blocking and the asyncio client share: the server's address, requests, and errors."""

import http.client
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import aiohttp
import grpc
import msgspec

from warmpod_indexer.api.messages import STATUS_CODES, pack_ids
from warmpod_indexer.scores import Scores, best_pods
from warmpod_proto.runtime.addresses import Address
from warmpod_proto.runtime.connections import describe
from warmpod_proto.runtime.rpc import bearer
from warmpod_proto.runtime.security import ClientTls
from warmpod_proto.stubs import warmpod_pb2 as pb

_HTTP_STATUSES = {code: status for status, code in STATUS_CODES.items()}
AnswerT = TypeVar("AnswerT")
Messages = Sequence[Mapping[str, Any]]


class ClientError(Exception):
    """A call failed. `status` is an HTTP status, also over gRPC: 503 if nothing answers, 504 on a timeout."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class ServerHandle:
    def __init__(self, address: str, token: str | None, tls: ClientTls | None, timeout: float) -> None:
        self.address, self.timeout = address.rstrip("/"), timeout
        self.url = urlsplit(self.address)
        self.is_grpc = "://" not in address
        if self.is_grpc:
            Address.parse(address)
        elif self.url.scheme not in ("http", "https") or not self.url.hostname or self.url.port == 0:
            raise ValueError(f"expected HOST:PORT for gRPC, or an http:// or https:// URL, not {address!r}")
        elif tls and self.url.scheme == "http":
            raise ValueError(f"TLS options need an https:// URL, not {address!r}")
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be printable ASCII, with no line break")
        self.metadata = bearer(token)
        self.headers = dict(self.metadata) | {"content-type": "application/json"}
        self.credentials = tls.grpc() if tls and self.is_grpc else None
        self.ssl = (tls or ClientTls()).http() if self.url.scheme == "https" else None

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            status, details = _HTTP_STATUSES.get(error.code(), 500), error.details() or error.code().name
            raise ClientError(status, f"cannot reach {self.address}: {details}" if status == 503 else details) from None
        except TimeoutError:
            raise ClientError(504, f"{self.address} gave no answer in {self.timeout:g} s") from None
        except OSError as error:
            raise ClientError(
                503, f"cannot reach {self.address}: {describe(getattr(error, 'os_error', error))}"
            ) from None
        except (http.client.HTTPException, aiohttp.ClientError) as error:
            raise ClientError(503, f"{self.address} gave no HTTP answer: {type(error).__name__}") from None

    def request_path(self, request_id: str) -> str:
        if self.is_grpc:
            raise ValueError("past_request needs the URL of a router's admin port")
        return f"/v1/requests/{quote(request_id, safe='', errors='replace')}"

    def read(self, status: int, body: bytes, kind: type[AnswerT]) -> AnswerT:
        try:
            if status == 200:
                return msgspec.json.decode(body, type=kind)
            message = str(msgspec.json.decode(body)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            message = f"{self.address} answered {status}, and not as warmpod does"
        raise ClientError(502 if status == 200 else status, message)


class Query:
    def __init__(
        self,
        model: str,
        prompt: str | Sequence[int] | None,
        messages: Messages | None,
        cache_salt: str | None,
        pods: Collection[str] | None,
        fields: Mapping[str, Any],
        limit: int | None = None,
    ) -> None:
        if limit is not None and not 0 <= operator.index(limit) < 2**32:
            raise ValueError("limit must be a whole number of pods")
        self._limit = int(limit or 0)
        if sum(content is not None for content in (prompt, messages, fields.get("input"))) != 1:
            raise ValueError("give either prompt or messages, or a Responses request's input")
        if isinstance(pods, str):
            raise TypeError("pods takes a list of pod ids, not one string")
        self._prompt = prompt if prompt is None or isinstance(prompt, str) else list(map(operator.index, prompt))
        # An empty prompt goes as a body, so that gRPC refuses it as HTTP does.
        self._pods, self._needs_body = list(pods or ()), bool(fields) or not self._prompt
        content = {
            name: value for name, value in (("prompt", self._prompt), ("messages", messages)) if value is not None
        }
        self._body = {**fields, "model": model, **content} | ({"cache_salt": cache_salt} if cache_salt else {})

    def http(self) -> bytes:
        return msgspec.json.encode(self._body | {"pods": self._pods} | ({"limit": self._limit} if self._limit else {}))

    def grpc(self) -> pb.ScoreRequest:
        prompt = pb.Prompt(model=self._body["model"], cache_salt=self._body.get("cache_salt", ""))
        if self._prompt is None or self._needs_body:
            prompt.body = msgspec.json.encode(self._body).decode()
        elif isinstance(self._prompt, str):
            prompt.text = self._prompt
        else:
            try:
                prompt.packed_token_ids = pack_ids(self._prompt)
            except OverflowError:
                raise ClientError(400, "Token ids must be whole numbers from 0 to 2**64 - 1.") from None
        return pb.ScoreRequest(prompt=prompt, pods=self._pods, packed=True, limit=self._limit)

    def limited(self, answer: Scores) -> Scores:
        """An older server ignores `limit`."""
        return Scores(answer.prompt_tokens, best_pods(answer.pods, self._limit)) if self._limit else answer

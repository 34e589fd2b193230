"""`warmpod score`: how much of a prompt each pod holds, and where a router would send it."""

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from rich.console import Console

from warmpod.score_tables import show_explanation, show_pods, show_request, show_scores
from warmpod.terminal import printable
from warmpod_indexer.scorer import PodList, PodStatus
from warmpod_indexer.scores import Scores
from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import ClientTls, read_file, read_secret
from warmpod_proto.runtime.settings import Settings
from warmpod_router.protocol.bodies import tenant_salt
from warmpod_router.scheduling.explanation import Explanation
from warmpod_router.status.request_report import RequestReport

if TYPE_CHECKING:
    from warmpod import Client

_DEFAULT_INDEXER, _DEFAULT_ROUTER = "127.0.0.1:50051", "127.0.0.1:8081"
_Answer = TypeVar("_Answer")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Settings):
    prompt: Annotated[str | None, "The text to score. With no request, the pods are listed.", "positional"] = None
    chat: Annotated[bool, "Score the text as a user's chat message, not as a completion."] = False
    tokens: Annotated[str | None, "Score these token ids, such as 1,2,3."] = None
    body: Annotated[Path | None, "Score the OpenAI or Anthropic request in this JSON file, such as /dev/stdin."] = None
    model: Annotated[str | None, "A base model or an adapter. Default: the only base model."] = None
    cache_salt: Annotated[str | None, "The request's cache salt."] = None
    tenant_key_file: Annotated[Path | None, "File with the caller's API key, for a router with --salt-by-key."] = None
    pods: Annotated[tuple[str, ...], "Show only this pod, as HOST:PORT."] = ()
    explain: Annotated[bool, "Ask a router where it would send the request, and why."] = False
    request: Annotated[str | None, "Ask a router about a past request, by its x-request-id."] = None
    json: Annotated[bool, "Print JSON."] = False
    indexer: Annotated[
        str | None, f"An indexer: HOST:PORT for gRPC, or its HTTP URL. Default: {_DEFAULT_INDEXER}, else the router."
    ] = None
    router: Annotated[str | None, f"A router's admin port, as HOST:PORT or a URL. Default: {_DEFAULT_ROUTER}."] = None
    admin_token_file: Annotated[Path | None, "File with the server's admin token."] = None
    ca_file: Annotated[Path | None, "PEM authorities of the server's certificate. Turns on TLS."] = None
    cert_file: Annotated[Path | None, "PEM certificate chain to show (mTLS)."] = None
    key_file: Annotated[Path | None, "PEM private key of that certificate."] = None
    timeout: Annotated[float, "Seconds to wait for the answer.", "positive"] = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        given = sum(source is not None for source in (self.prompt, self.tokens, self.body))
        if given > 1:
            raise UsageError("give only one of a text, --tokens and --body")
        if self.chat and self.prompt is None:
            raise UsageError("--chat needs a text")
        if self.explain and not given:
            raise UsageError("--explain needs a request: a text, --tokens or --body")
        if self.request is not None and (given or self.indexer or not self.request.strip()):
            raise UsageError("--request takes a request's id, and goes with neither a prompt nor --indexer")
        if self.indexer and (self.router or self.explain):
            raise UsageError(
                f"--indexer does not go with --{'router' if self.router else 'explain'}: use --router alone"
            )
        if self.key_file and not self.cert_file:
            raise UsageError("--key-file needs --cert-file")


def run(settings: ScoreSettings) -> int:
    from warmpod import ClientError  # Not at the top: every `--help` loads this module.

    request = _request(settings)
    try:
        answer = _ask(settings, lambda client: _answer(client, settings, request))
    except ClientError as error:
        advice = " Give it with --admin-token-file." if error.status == 401 else ""
        print(f"warmpod: {printable(error.message)}{advice}", file=sys.stderr)
        return 1
    if settings.json:
        print(msgspec.json.encode(answer).decode())
        return 0
    # A row stays one line, however narrow the terminal: numbers that are folded cannot be read.
    console = Console(highlight=False, markup=False, emoji=False, width=1000)
    if isinstance(answer, Explanation):
        show_explanation(console, answer)
        if answer.salts_by_key and not settings.tenant_key_file:
            console.print("This router salts each request by its API key. Give the caller's with --tenant-key-file.")
    elif isinstance(answer, RequestReport):
        show_request(console, answer)
    elif isinstance(answer, Scores):
        show_scores(console, answer)
    else:
        show_pods(console, answer.pods)
    return 0


def _request(settings: ScoreSettings) -> dict[str, Any] | None:
    if settings.tokens is not None:
        words = settings.tokens.strip().strip("[]").replace(",", " ").split()
        if not words or not all(word.isdecimal() and len(word) < 20 for word in words):
            raise UsageError("--tokens takes whole numbers, such as 1,2,3")
        return {"prompt": list(map(int, words))}
    if settings.body is not None:
        text = read_file(settings.body, "--body")
        try:
            body = msgspec.convert(json.loads(text), dict[str, Any])
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--body {settings.body} is not a JSON object: {error}") from None
        if sum(body.get(name) is not None for name in ("prompt", "messages", "input")) != 1:
            raise UsageError(f"--body {settings.body} must have either `prompt` or `messages` or `input`")
        return body
    if settings.prompt is None:
        return None
    try:
        prompt = settings.prompt.encode().decode()
    except UnicodeError:
        raise UsageError("the text is not UTF-8") from None
    return {"messages": [{"role": "user", "content": prompt}]} if settings.chat else {"prompt": prompt}


def _ask(settings: ScoreSettings, question: "Callable[[Client], _Answer]") -> _Answer:
    from warmpod import Client, ClientError

    token = read_secret(settings.admin_token_file, "--admin-token-file")
    tls = ClientTls(ca_file=settings.ca_file, cert_file=settings.cert_file, key_file=settings.key_file)
    secure = bool(settings.ca_file or settings.cert_file)
    router = settings.router or _DEFAULT_ROUTER
    router = router if "://" in router else f"{'https' if secure else 'http'}://{router}"
    if settings.indexer or settings.router or settings.explain or settings.request:
        addresses = [settings.indexer or router]
    else:
        addresses = [_DEFAULT_INDEXER, router]
    for address in addresses:
        try:
            client = Client(address, token=token, tls=tls if secure else None, timeout=settings.timeout)
        except ValueError as error:
            raise UsageError(f"--{'indexer' if settings.indexer else 'router'}: {error}") from None
        try:
            with client:
                return question(client)
        except ClientError as error:
            if len(addresses) == 1 or error.status != 503:
                raise
    raise ClientError(503, f"no answer at {' or '.join(addresses)}. Name a server with --indexer or --router.")


def _answer(
    client: "Client", settings: ScoreSettings, request: dict[str, Any] | None
) -> PodList | Scores | Explanation | RequestReport:
    if settings.request:
        return msgspec.convert(client.past_request(settings.request.strip()), RequestReport)
    if request is None:
        return PodList([pod for pod in client.pods() if not settings.pods or pod.pod in settings.pods])
    flags = {"model": settings.model, "cache_salt": settings.cache_salt, "pods": settings.pods}
    request = request | {name: value for name, value in flags.items() if value}
    if key := read_secret(settings.tenant_key_file, "--tenant-key-file"):
        request["cache_salt"] = tenant_salt(key, str(request.get("cache_salt") or ""))
    request["model"] = request.get("model") or _only_model(client.pods())
    try:
        return msgspec.convert(client.explain(**request), Explanation) if settings.explain else client.score(**request)
    except (TypeError, ValueError) as error:
        raise UsageError(f"--body {settings.body} is not an inference request: {error}") from None


def _only_model(pods: Iterable[PodStatus]) -> str:
    models = sorted({pod.models[0] for pod in pods if pod.models})
    if len(models) != 1:
        raise UsageError(f"name a model with --model; the pods serve {printable(', '.join(models)) or 'none yet'}")
    return models[0]

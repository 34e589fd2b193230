"""The only edits that the router makes to a request body, and the little that it reads from a form."""

import asyncio
import base64
import contextlib
import hmac
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from warmpod_indexer.engines import STRIPPED_OPTIONS
from warmpod_indexer.tokens.json_limits import leniently
from warmpod_proto.runtime.errors import ApiError

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_salt: Callable[[bytes | msgspec.Raw], str | None] = msgspec.json.Decoder(str | None).decode
_find_form_model = re.compile(rb'; name="?model"?\r\n').search
_LONGEST_FORM_PART = 2048
_INLINE_BYTES = 2**20

_Change = TypeVar("_Change")
_Result = TypeVar("_Result")


def tenant_salt(key: str, own_salt: str | None) -> str:
    """A salt that only the key's holder can produce. The caller's own salt still divides that cache further."""
    message = b"warmpod cache salt 1\0" + (own_salt or "").encode(errors="surrogatepass")
    digest = hmac.digest(key.encode(errors="surrogateescape"), message, "sha256")
    return base64.urlsafe_b64encode(digest[:24]).decode()


def edited(body: bytes, salt_key: str | None) -> tuple[bytes, str | None]:
    """A valid JSON object as it goes to the pod, and the `cache_salt` that was derived from `salt_key`."""
    fields = leniently(_decode_fields, body)
    changes = _without_stripped_options(fields)
    salt = None
    if salt_key is not None:
        salt = tenant_salt(salt_key, _own_salt(fields))
        changes["cache_salt"] = salt
    if not changes:
        return body, None
    return _changed(body, fields, changes), salt


def with_model(body: bytes, model: str) -> bytes:
    return with_fields(body, {"model": model})


def with_fields(body: bytes, changes: Mapping[str, object]) -> bytes:
    """`msgspec.UNSET` removes a field."""
    return _changed(body, leniently(_decode_fields, body), changes)


async def off_loop_if_large(edit: Callable[[bytes, _Change], _Result], body: bytes, change: _Change) -> _Result:
    return edit(body, change) if len(body) <= _INLINE_BYTES else await asyncio.to_thread(edit, body, change)


def _changed(body: bytes, fields: dict[str, msgspec.Raw], changes: Mapping[str, object]) -> bytes:
    added = {name: value for name, value in changes.items() if value is not msgspec.UNSET}
    if fields and changes.keys().isdisjoint(fields):
        end = body.rindex(b"}")
        return b"%b,%b%b" % (body[:end], msgspec.json.encode(added)[1:-1], body[end:]) if added else body
    kept = {name: value for name, value in fields.items() if name in added or name not in changes}
    # Encoding anew also drops a second copy of a key, which the engine might prefer. Values keep their bytes.
    return msgspec.json.encode(kept | added)


def _without_stripped_options(fields: dict[str, msgspec.Raw]) -> dict[str, object]:
    changes: dict[str, object] = {}
    for field, names in STRIPPED_OPTIONS.items():
        with contextlib.suppress(ValueError):
            options = _decode_fields(fields.get(field, b"{}"))
            if not options.keys().isdisjoint(names):
                changes[field] = {name: value for name, value in options.items() if name not in names}
    return changes


def _own_salt(fields: dict[str, msgspec.Raw]) -> str | None:
    try:
        return _decode_salt(fields.get("cache_salt", b"null"))
    except ValueError:
        raise ApiError(400, "`cache_salt` must be a text.", param="cache_salt") from None


def form_model(body: bytes) -> str | None:
    """The `model` field of a multipart form."""
    try:
        return body[_form_model_place(body)].decode() or None
    except UnicodeDecodeError:
        raise ApiError(400, "The form's model is not UTF-8.", param="model") from None


def other_model_names(body: bytes, is_form: bool) -> list[str]:
    """What an engine might take for the model besides the first `model`: a form's second one, or `lora_path`."""
    if is_form:
        rest = body[_form_model_place(body).stop :]
        return ["a second `model`"] if _find_form_model(rest) else []
    text = bytes(leniently(_decode_fields, body).get("lora_path", b"null"))
    try:
        named = msgspec.json.decode(text, type=str | list[str | None] | None)
    except ValueError:
        raise ApiError(400, "`lora_path` must be a name or a list of names.", param="lora_path") from None
    return [name for name in (named if isinstance(named, list) else [named]) if name]


def with_form_model(body: bytes, model: str) -> bytes:
    place, view = _form_model_place(body), memoryview(body)
    if not place.stop:  # The form has no such field. Its first line is the boundary.
        boundary = body[:_LONGEST_FORM_PART].lstrip().partition(b"\r\n")[0]
        return b'%b\r\nContent-Disposition: form-data; name="model"\r\n\r\n%b\r\n%b' % (boundary, model.encode(), body)
    return b"".join((view[: place.start], model.encode(), view[place.stop :]))


def _form_model_place(body: bytes) -> slice:
    if (found := _find_form_model(body)) is None:
        return slice(0, 0)
    head, blank, rest = body[found.start() : found.start() + _LONGEST_FORM_PART].partition(b"\r\n\r\n")
    start = found.start() + len(head) + len(blank)
    return slice(start, start + len(rest.partition(b"\r\n")[0]))

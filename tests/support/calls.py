"""Plain blocking HTTP calls. Both raise `HTTPError`."""

import json
import urllib.request
from email.message import Message
from typing import Any, NamedTuple


class Answer(NamedTuple):
    body: Any
    """Decoded if it is JSON, else text."""
    headers: Message


def call(url, body=None, headers=None):
    """A POST of `body` as JSON, or else a GET."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
    with urllib.request.urlopen(request, timeout=120) as response:
        text, is_json = response.read().decode(), response.headers.get_content_type() == "application/json"
        return Answer(json.loads(text) if is_json else text, response.headers)


def metric_sum(url, *starts):
    """The sum of the samples on a server's `/metrics` whose lines have one of these starts."""
    lines = call(f"{url}/metrics").body.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(starts))

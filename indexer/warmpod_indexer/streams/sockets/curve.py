"""Encrypts event sockets with ZMQ CURVE."""

import hashlib
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from warmpod_proto.runtime.errors import UsageError
from warmpod_proto.runtime.security import read_secret

_SHORTEST_SECRET = 16


class Curve:
    """CURVE keys, derived from one shared secret.

    A client cannot finish the handshake without the server's public key, and that key never crosses the wire.
    So the secret admits clients as well as proving the server.
    """

    def __init__(self, path: Path) -> None:
        secret = read_secret(path, "--curve-key-file") or ""
        if len(secret) < _SHORTEST_SECRET:
            raise UsageError(f"--curve-key-file {path} is too short. Make one with: openssl rand -hex 32")
        if not zmq.has("curve"):
            raise UsageError("--curve-key-file needs a pyzmq that was built with libsodium, as its wheels are")
        self._secret_key = z85.encode(hashlib.sha256(b"warmpod curve 1 " + secret.encode()).digest())
        self._public_key = zmq.curve_public(self._secret_key)

    def protect(self, socket: zmq.Socket[Any], binds: bool) -> None:
        if binds:
            socket.curve_secretkey, socket.curve_server = self._secret_key, True
        else:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = self._public_key

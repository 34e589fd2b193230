"""Why a connection failed, in words."""

import os
import socket
import ssl


def describe(error: OSError) -> str:
    """asyncio puts the address where the cause should be, and TLS and DNS errors have numbers of their own."""
    if isinstance(error, ssl.SSLError | socket.gaierror) or not error.errno or error.errno < 0:
        return error.strerror or str(error) or type(error).__name__
    return os.strerror(error.errno).lower()

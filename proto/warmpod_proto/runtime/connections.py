"""Why a connection failed, in words."""

import errno
import os
import socket
import ssl

_LOCAL_LIMITS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def is_local_limit(error: BaseException) -> bool:
    """Whether this process ran out of descriptors or memory, which says nothing about the other end."""
    return getattr(error, "errno", None) in _LOCAL_LIMITS


def describe(error: OSError) -> str:
    """The cause of an error. asyncio's own text names only the address. TLS and DNS errors have no OS errno."""
    if isinstance(error, ssl.SSLError | socket.gaierror) or not error.errno or error.errno < 0:
        return error.strerror or str(error) or type(error).__name__
    return os.strerror(error.errno).lower()

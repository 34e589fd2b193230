"""Plays a cluster's DNS in a Python process: each name is a file of addresses in the folder $CLUSTER_DNS."""

import os
import socket
from pathlib import Path

_system_look_up = socket.getaddrinfo


def _look_up(host, *arguments, **options):
    if isinstance(host, str) and (record := Path(os.environ["CLUSTER_DNS"], host)).is_file():
        if addresses := record.read_text().split():
            return [found for address in addresses for found in _system_look_up(address, *arguments, **options)]
    elif not str(host).endswith(".svc"):
        return _system_look_up(host, *arguments, **options)
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


socket.getaddrinfo = _look_up

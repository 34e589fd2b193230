"""A real Redis on loopback, which can be paused, killed and restarted."""

import signal
import socket
import tempfile

import redis

from tests.support.processes import Process, free_port, wait_until


class RedisServer:
    """`flags` go to redis-server. With `tls=(cert_file, key_file)` it speaks only TLS. It keeps nothing on disk."""

    def __init__(self, *flags, tls=None):
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        ports = ["--port", self.port]
        if tls:
            ports = ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            ports += ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]
        self._command = ["redis-server", "--bind", "127.0.0.1", *ports, "--save", "", *flags]
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.__exit__(*failure)

    def start(self):
        self.process = Process(*self._command, cwd=tempfile.gettempdir())
        wait_until(self._listens, "redis-server")

    def kill(self):
        self.process.__exit__(None)

    def pause(self):
        self.process.send(signal.SIGSTOP)

    def resume(self):
        self.process.send(signal.SIGCONT)

    def client(self, **options):
        return redis.Redis.from_url(self.url, **options)

    def _listens(self):
        assert self.process.running(), self.process.output()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

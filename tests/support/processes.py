"""Real warmpod processes on loopback, for tests and benchmarks."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

# Below the kernel's ephemeral range, so that no outgoing connection takes a port between its choice and its use.
_FIRST_PORT, _PORTS = 10000, 22000
_offsets = itertools.count(int.from_bytes(os.urandom(4)))


def free_port(count=1):
    """The first of `count` consecutive free ports."""
    while True:
        ports = [_FIRST_PORT + next(_offsets) % _PORTS for _ in range(count)]
        if ports[-1] - ports[0] == count - 1 and all(map(_is_free, ports)):
            return ports[0]


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_address():
    return f"127.0.0.1:{free_port()}"


def free_endpoint(count=1):
    return f"tcp://127.0.0.1:{free_port(count)}"


def wait_until(condition, what="the condition", seconds=60.0):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


def answers_ok(url):
    try:
        with urllib.request.urlopen(url, timeout=5) as response:
            return response.status == 200
    except (urllib.error.URLError, OSError):
        return False


class Process:
    """A child process whose output is kept. As a context manager, it is killed on exit."""

    def __init__(self, *command, env=None, cwd=None):
        self.command = [str(word) for word in command]
        self._log = tempfile.NamedTemporaryFile(prefix="warmpod-", suffix=".log")  # noqa: SIM115
        self._child = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )
        self.pid = self._child.pid

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(f"--- {' '.join(self.command)}\n{self.output()[-4000:]}")
        self._log.close()

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def running(self):
        return self._child.poll() is None

    def send(self, signal_number):
        self._child.send_signal(signal_number)

    def wait(self, seconds=60.0):
        return self._child.wait(seconds)

    def stop(self, seconds=60.0):
        self.send(signal.SIGTERM)
        return self.wait(seconds)

    def kill(self):
        self._child.kill()
        self._child.wait()

    def wait_for(self, url, seconds=60.0):
        """Waits until `url` answers 200, and fails at once if the process ends."""

        def ready():
            assert self.running(), f"{' '.join(self.command)} ended:\n{self.output()}"
            return answers_ok(url)

        wait_until(ready, url, seconds)
        return self


class ProcessGroup(Process):
    """A server that starts processes of its own, which are killed with it."""

    def __init__(self, *command, **options):
        super().__init__("setsid", *command, **options)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        super().kill()


def warmpod(*arguments, **options):
    return Process(sys.executable, "-m", "warmpod", *arguments, **options)


def children_of(pid):
    """The ids of a process's living children, such as a router's front ends."""
    listed = [child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()]
    return [child for child in map(int, listed) if is_alive(child)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def holder_of(pids, client_port):
    """Which of these processes has accepted the TCP connection from this port, if any."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    sockets = {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{client_port:04X}")}
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if str(descriptor.readlink()) in sockets:
                    return pid
    return None

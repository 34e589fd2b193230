"""Timed workers as real processes."""

from contextlib import ExitStack, contextmanager

from tests.support.calls import call, metric_sum
from tests.support.processes import free_address, free_endpoint, warmpod

INSTANT = ("--step-ms", 0, "--decode-context-ns", 0, "--prefill-token-us", 0, "--prefill-context-ns", 0)
"""Flags for a timed worker that takes no time at all."""


class Worker:
    """One `warmpod worker`. It binds its event and replay sockets, unless told otherwise. `restart` keeps its ports."""

    def __init__(self, *flags, model="demo", backend="timed", events=True, replay=True, events_to=None, env=None):
        self.id = free_address()
        self.url = f"http://{self.id}"
        self.model = model
        self.events = free_endpoint() if events and not events_to else None
        self.replay = free_endpoint() if replay and (self.events or events_to) else None
        sockets = {"--events": self.events, "--replay": self.replay, "--events-to": events_to}
        self._arguments = ["worker", "--model", model, "--backend", backend, "--listen", self.id, *flags]
        self._arguments += [word for flag, endpoint in sockets.items() if endpoint for word in (flag, endpoint)]
        self._env = env
        self.process = warmpod(*self._arguments, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.process.__exit__(*failure)

    @property
    def pod(self):
        """The value for `--pod`."""
        parts = {"events": self.events, "replay": self.replay}
        return ",".join([self.url, *(f"{key}={endpoint}" for key, endpoint in parts.items() if endpoint)])

    def wait(self, seconds=120):
        self.process.wait_for(f"{self.url}/health", seconds)
        return self

    def restart(self):
        self.process.__exit__(None)
        self.process = warmpod(*self._arguments, env=self._env)
        return self.wait()

    def post(self, path, body):
        return call(self.url + path, body).body

    def complete(self, prompt, **fields):
        """Sends a completion straight to the worker, and returns its `cached_tokens`."""
        answer = self.post("/v1/completions", {"model": self.model, "prompt": prompt, "max_tokens": 1} | fields)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def metric(self, name):
        """The sum of a metric's samples."""
        return metric_sum(self.url, f"{name}{{", f"{name} ")


@contextmanager
def workers(count, *flags, **options):
    """Starts `count` workers side by side, and yields them once all answer."""
    with ExitStack() as stack:
        started = [stack.enter_context(Worker(*flags, **options)) for _ in range(count)]
        yield [worker.wait() for worker in started]


def pod_flags(fleet):
    return [word for worker in fleet for word in ("--pod", worker.pod)]

"""One life of one front end, as the scheduler's process sees it."""

import asyncio
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

import zmq

from warmpod_proto.runtime.errors import ApiError, UsageError
from warmpod_proto.runtime.tracing import continue_trace
from warmpod_router.live import link
from warmpod_router.live.service import SchedulerService
from warmpod_router.processes import wire
from warmpod_router.processes.channel import Channel

log = logging.getLogger(__name__)


class FrontEndSession:
    def __init__(
        self,
        start: wire.Start,
        context: zmq.Context[zmq.Socket[bytes]],
        service: SchedulerService,
        after_messages: Callable[[], None],
        keep_metrics: Callable[[bytes], None],
    ) -> None:
        """Starts the process. Raises `UsageError`."""
        self.listening, self.exited = asyncio.Event(), asyncio.Event()
        self.unanswered_pings = 0
        self._serial, self._service = start.serial, service
        self._after_messages, self._keep_metrics = after_messages, keep_metrics
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._pings = self._pongs = 0
        self._heard = asyncio.Event()
        self._answerers: dict[type, Callable[[Any], Awaitable[link.Answer]]] = {
            link.Admit: service.admit,
            link.AwaitFirstChecks: service.await_first_checks,
            link.AwaitModel: service.await_model,
            link.Schedule: service.schedule,
            link.AskPodRecord: service.pod_record,
            link.FindResponse: service.find_response,
        }
        self._folder = ""
        try:
            self._folder = folder = tempfile.mkdtemp(prefix="warmpod-")
            paths = f"{folder}/scheduler", f"{folder}/front-end"
            self._channel = Channel(context, *paths, wire.ToScheduler, self._receive, self.kill)
        except (OSError, zmq.ZMQError) as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise UsageError(f"--processes needs a short, writable TMPDIR for its sockets: {error}") from None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warmpod_router.processes", folder, str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=list(filter(None, [start.counts_descriptor, start.token_cache_descriptor])),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        except OSError as error:
            self._close_channel()
            raise UsageError(f"cannot start a front end: {error.strerror}") from None
        self.pid = self._process.pid
        self.tell(pickle.dumps(start))

    def tell(self, pickled: bytes) -> None:
        self._channel.send(wire.Pickled(pickled))

    def ping(self, wants_metrics: bool) -> int:
        self._pings += 1
        self._channel.send(wire.Ping(self._pings, wants_metrics))
        return self._pings

    async def pong(self, ping: int) -> None:
        while self._pongs < ping and not self.exited.is_set():
            self._heard.clear()
            await self._heard.wait()

    def drain(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def interrupt(self) -> None:
        self._channel.send(wire.Interrupt())

    def kill(self, cause: str) -> None:
        if self._process.returncode is None:
            log.error("killing the front end with the process id %d: %s", self.pid, cause)
            self._process.kill()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def release(self) -> int:
        """Ends all that the front end had begun, and returns its exit status."""
        self._process.kill()
        status = await asyncio.to_thread(self._process.wait)
        self._channel.read()  # Its last reports.
        self._close_channel()
        for task in self._calls.values():
            task.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
        self._service.abandon(wire.numbers_of(self._serial))
        self._after_messages()
        self.exited.set()
        self._heard.set()
        return status

    def _close_channel(self) -> None:
        self._channel.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, batch: list[wire.ToScheduler]) -> None:
        for message in batch:
            if isinstance(message, wire.Asked):
                self._calls[message.call] = self._loop.create_task(self._answer(message))
            elif not isinstance(message, _CONTROL):
                try:
                    self._service.send(message)
                except Exception:
                    log.exception("cannot take a front end's %s", type(message).__name__)
            elif isinstance(message, wire.Withdrawn):
                if task := self._calls.pop(message.call, None):
                    task.cancel()
            elif isinstance(message, wire.Pong):
                self._pongs, self.unanswered_pings = max(self._pongs, message.serial), 0
                if message.metrics is not None:
                    self._keep_metrics(message.metrics)
                self._heard.set()
            else:
                # Both sockets are connected by now, and without their folder a SIGKILL leaves nothing behind.
                shutil.rmtree(self._folder, ignore_errors=True)
                self.listening.set()
        self._after_messages()

    async def _answer(self, asked: wire.Asked) -> None:
        call, question = asked.call, asked.question
        if isinstance(question, link.Schedule) and question.traceparent:
            continue_trace(question.traceparent)
        try:
            self._channel.send(wire.Answered(call, await self._answerers[type(question)](question)))
        except ApiError as error:
            self._channel.send(wire.Refused.of(call, error))
        except Exception:
            log.exception("cannot answer a front end's %s", type(question).__name__)
            failed = ApiError(500, "The router failed. Its log has the cause.", code="internal_error")
            self._channel.send(wire.Refused.of(call, failed))
        finally:
            self._calls.pop(call, None)
            self._after_messages()


_CONTROL = (wire.Withdrawn, wire.Pong, wire.Listening)

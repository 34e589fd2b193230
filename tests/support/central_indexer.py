"""`warmpod indexer` as a real process, and publishers that connect to it."""

import http.client
import itertools
import json
import time

import zmq

from tests.support.processes import free_address, free_endpoint, wait_until, warmpod
from warmpod import Client, ClientError
from warmpod_proto.kv.events import BlockStored, encode_batch
from warmpod_proto.kv.framing import Message, live_frames, make_topic

BLOCK = 4
_hashes = itertools.count(1)


def stored(tokens, adapter=None, salt=None, medium="GPU"):
    """The event that vLLM sends for the whole blocks of a new prompt."""
    count = len(tokens) // BLOCK
    extra_keys = [[key for key in (adapter, not block and salt) if key] or None for block in range(count)]
    hashes = list(itertools.islice(_hashes, count))
    return BlockStored(hashes, None, list(tokens)[: count * BLOCK], BLOCK, adapter and 1, medium, adapter, extra_keys)


class CentralIndexer:
    """`options` are what a client needs to be let in."""

    def __init__(self, *flags, grpc=None, **options):
        self.http, self.grpc, self.events = free_address(), grpc or free_address(), free_endpoint()
        self.url = f"{'https' if options.get('tls') else 'http'}://{self.http}"
        self.process = warmpod("indexer", "--http", self.http, "--grpc", self.grpc, "--events", self.events, *flags)
        self.client = Client(self.url, **options)
        self._sockets, self._seqs = {}, {}

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        for socket in self._sockets.values():
            socket.close(0)
        self.process.__exit__(*failure)

    def wait(self):
        def answers():
            assert self.process.running(), self.process.output()
            try:
                return self.client.pods() is not None
            except ClientError:
                return False

        wait_until(answers, "the indexer")
        return self

    def publish(self, pod, model, *events):
        """Sends one batch, and waits until it is applied."""
        if pod not in self._sockets:
            socket = self._sockets[pod] = zmq.Context.instance().socket(zmq.XPUB)
            socket.rcvtimeo = 60_000
            socket.connect(self.events)
            socket.recv()  # The subscription.
        seq = self._seqs[pod] = self._seqs.get(pod, -1) + 1
        message = Message(make_topic(pod, model), seq, encode_batch(time.time(), events))
        self._sockets[pod].send_multipart(live_frames(message))
        wait_until(lambda: any((known.pod, known.seq) == (pod, seq) for known in self.client.pods()), "the batch")

    def call(self, method, path, body=None, headers=None):
        """The status and the body, decoded if it is JSON."""
        connection = http.client.HTTPConnection(self.http, timeout=60)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()
        finally:
            connection.close()

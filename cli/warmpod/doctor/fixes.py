"""The flags that mend each cause, in the words of the pod's own engine."""

from dataclasses import dataclass

from warmpod.doctor.findings import Cause, Code
from warmpod_indexer.engines.base import ANY_HOST, Engine, EventConfig
from warmpod_indexer.pods import PodSpec
from warmpod_proto.kv.framing import make_topic
from warmpod_proto.runtime.addresses import Address, Endpoint

_EVENTS_PORT = 5557
# Leaves room for the event ports of more ranks.
_REPLAY_OFFSET = 100


@dataclass(frozen=True)
class Fixes:
    pod: PodSpec
    model: str
    engine: Engine
    central: Endpoint | None
    """Where the pod is to connect. None if it is to bind."""

    @property
    def reported(self) -> EventConfig:
        return self.engine.events or EventConfig(None)

    def events_off(self) -> Cause:
        dial = "" if self.pod.events or self.central else f"Name it as --pod {self._dialled(_EVENTS_PORT)}. "
        return Cause(Code.EVENTS_OFF, f"{dial}Start it with {self._event_flags()}")

    def silent_behind_sidecar(self) -> Cause:
        fix = "If a sidecar holds that port, the engine's --kv-events-config must bind the sidecar's --engine-events."
        return Cause(Code.EVENTS_OFF, fix)

    def unless_sidecar(self, cause: Cause, bound: int) -> Cause:
        """Puts a sidecar's fix before that of `cause`: the sidecar may just dial the wrong port of the engine."""
        outlet = f" and --events-to {self._central_from_pod}" if self.central else ""
        fix = f"If the pod has a sidecar, give that --engine-events tcp://127.0.0.1:{bound}{outlet}."
        return Cause(cause.code, f"{fix} Otherwise: {cause.fix}")

    def bind_connect(self) -> Cause:
        wanted = "connect to the router, and not bind" if self.central else "bind, and not connect"
        if not self.central and self.reported.endpoint:
            wanted += f", unless the router gets --events {self.reported.endpoint}"
        fix = f"It must {wanted}. {self.engine.advice.bind_rule} Start it with {self._event_flags()}"
        return Cause(Code.BIND_CONNECT, fix)

    def wrong_port(self, bound: int | None = None) -> Cause:
        if bound is not None:
            return Cause(Code.WRONG_PORT, f"Give --pod {self._dialled(bound)}, or --pod-events-port {bound}.")
        ours = f"--events {self.central}" if self.central else f"events={self.pod.events}"
        return Cause(Code.WRONG_PORT, f"Its endpoint and {ours} must agree. For that one, use {self._event_flags()}")

    def wrong_topic(self) -> Cause:
        return Cause(Code.WRONG_TOPIC, f"Start it with {self._event_flags()}")

    def wrong_address(self, credited: str) -> Cause:
        fix = f"Give the pod one address, {self.pod.id} or {credited}, in the router's and the indexer's --pod"
        return Cause(Code.WRONG_ADDRESS, f"{fix}, and in any sidecar's --pod-id.")

    def blocked(self) -> Cause:
        return Cause(Code.BLOCKED, "Open the event port in the firewall or NetworkPolicy, and start any sidecar.")

    def wrong_key(self) -> Cause:
        return Cause(Code.WRONG_KEY, "Give the sidecar and the router the same --curve-key-file, or neither one.")

    def caching_off(self) -> Cause:
        return Cause(Code.PREFIX_CACHING_OFF, self.engine.advice.caching_on)

    def no_cached_tokens(self) -> Cause:
        return Cause(Code.NO_CACHED_TOKENS, self.engine.advice.cached_tokens_on)

    def old_engine(self) -> Cause:
        return Cause(Code.OLD_ENGINE, self.engine.advice.upgrade)

    def no_replay(self) -> Cause:
        if bound := self.reported.replay:
            give = f"replay=tcp://{self._on_pod(bound.address.port)}"
            return Cause(Code.NO_REPLAY, f"Add {give} to its --pod, or give --pod-replay-port {bound.address.port}.")
        replay = Endpoint(Address(self.pod.address.host, self._replay_port))
        fix = f"Start it with {self.engine.replay_flags(replay)}, and add replay={replay} to its --pod."
        return Cause(Code.NO_REPLAY, fix)

    def wrong_ranks(self, ranks: int) -> Cause:
        flag = (
            f"--ranks {self.pod.first_rank + ranks}"
            if self.central
            else f"ranks={ranks} in its --pod, or --pod-ranks {ranks}"
        )
        return Cause(Code.WRONG_RANKS, f"Give {flag}.")

    @property
    def _topic(self) -> str:
        return make_topic(self.pod.id, self.model).decode()

    @property
    def _events_port(self) -> int:
        endpoint = self.central or self.pod.events
        return endpoint.address.port if endpoint else _EVENTS_PORT

    @property
    def _replay_port(self) -> int:
        endpoint = self.pod.replay or self.reported.replay
        return endpoint.address.port if endpoint else self._events_port + _REPLAY_OFFSET

    @property
    def _central_from_pod(self) -> str:
        anywhere = self.central and self.central.address.host in ANY_HOST
        return f"tcp://ROUTER_HOST:{self._events_port}" if anywhere else str(self.central)

    def _on_pod(self, port: int) -> str:
        return f"{self.pod.id.rpartition(':')[0]}:{port}"

    def _dialled(self, port: int) -> str:
        return f"{self.pod.url},events=tcp://{self._on_pod(port)}"

    def _event_flags(self) -> str:
        endpoint = self._central_from_pod if self.central else f"tcp://{self._on_pod(self._events_port)}"
        return self.engine.event_flags(endpoint, not self.central, self._replay_port, self._topic)

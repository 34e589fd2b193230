"""Why a publisher is not exact, and what a user can do about it."""

from enum import Enum

_DOCTOR = "warmpod doctor checks the ports and names the flags."


class Diagnosis(Enum):
    NO_EVENTS = (
        "No KV events have arrived from this pod, so its cache is guessed from what was routed to it.",
        f"If the engine can publish KV events, turn them on. {_DOCTOR}",
    )
    CANNOT_PUBLISH = (
        "Its engine has no KV events, so its cache is guessed from what was routed to it.",
        "Nothing needs doing. The guess is best if all its requests pass through one router.",
    )
    UNANNOUNCED_STATE = (
        "Its model has a sliding window or a Mamba state, which this engine's events do not show. "
        "Its scores are upper bounds.",
        "Nothing needs doing: conversations still stay on their pod. warmpod doctor tells more.",
    )
    EVENTS_UNREACHABLE = (
        "Its events port cannot be reached.",
        f"If the engine is up, check events= in --pod, or --pod-events-port. {_DOCTOR}",
    )
    REPLAY_ONLY = (
        "Its events arrive only through its replay port, seconds late.",
        f"Check the address that the engine publishes its events to. {_DOCTOR}",
    )
    LAGGING = (
        "Its events arrive faster than this process applies them, so its scores are over a second old.",
        "Give this process more CPU, add routers, or move the index to a warmpod indexer.",
    )
    CATCHING_UP = (
        "Missed events are being fetched or applied. Meanwhile it scores 0.",
        "Wait a few seconds. If this lasts, check the pod's replay port and its sidecar.",
    )
    HITS_BELOW_SCORES = (
        "It keeps reporting fewer cached tokens than predicted.",
        "Look for a cache reset that is not yet announced, or a replaced adapter. warmpod doctor tests predictions.",
    )
    HITS_ABOVE_SCORES = (
        "It keeps reporting more cached tokens than predicted.",
        "Check that warmpod has the engine's tokenizer and chat template, and that the events are this pod's own. "
        "warmpod doctor tests both.",
    )
    SIDECAR_NOT_EXACT = (
        "Its sidecar does not know the engine's whole cache.",
        "Check the sidecar's --engine-events and --engine-replay. If they are right, it started too late for the "
        "engine's replay log, and becomes exact when the engine restarts or resets its cache.",
    )
    NO_BATCH_YET = (
        "It is connected, but has published nothing since.",
        "Send it a request. If that causes its very first batch, it becomes exact.",
    )
    EVENTS_MISSED = (
        "Some of its events were missed, so it may hold more than is listed.",
        "It heals with traffic, and is exact after the engine restarts or resets its cache. "
        "A replay port or a sidecar prevents this.",
    )
    UNKNOWN_LAYOUT = (
        "Its events do not say by which rule each KV cache group hits, so scores use the strictest.",
        "vLLM names the rules since 0.22. For chunked local attention, no version does, and nothing needs doing.",
    )
    EVENTS_UNUSABLE = (
        "Some of its blocks could not be indexed.",
        "The log and warmpod_events_unusable_total give the reason. If it is the limit, raise --max-blocks.",
    )

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = remedy

import msgspec
import pytest

from warmpod_indexer.discovery.pod_objects import PodObject, ReadyPods
from warmpod_indexer.discovery.settings import DiscoverySettings
from warmpod_indexer.pods import PodSpec
from warmpod_proto.runtime.errors import UsageError

SETTINGS = DiscoverySettings(selector="app=vllm", pod_events_port=5557)


def pod(uid="a", *, ip="10.0.0.1", phase="Running", created="2026-01-01T00:00:00Z", labels=(), **annotations):
    metadata = {"name": uid, "uid": uid, "resourceVersion": "1", "creationTimestamp": created}
    metadata["annotations"] = {f"warmpod/{name.replace('_', '-')}": value for name, value in annotations.items()}
    metadata["labels"] = dict(labels)
    status = {"phase": phase, "podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]}
    return msgspec.convert({"metadata": metadata, "status": status}, PodObject)


def specs_of(*pods):
    ready = ReadyPods(SETTINGS)
    for each in pods:
        ready.update(each)
    return ready.specs()


@pytest.mark.parametrize("unusable", [pod(phase="Failed"), pod(phase="Succeeded"), pod(ip=""), pod(ip="example.com")])
def test_a_pod_that_is_marked_ready_but_cannot_serve_is_left_out(unusable):
    assert specs_of(pod(), unusable) == []


@pytest.mark.parametrize("text", ["", "0", "-1", "65536", "http", "80.5", "9" * 5000, "\N{SUPERSCRIPT TWO}"])
def test_a_bad_annotation_falls_back_to_the_setting(text):
    (spec,) = specs_of(pod(port=text, events_port=text, replay_port=text, ranks=text))
    assert (spec.id, str(spec.events), spec.replay, spec.ranks) == ("10.0.0.1:8000", "tcp://10.0.0.1:5557", None, 1)


@pytest.mark.parametrize(("text", "drains"), [("true", True), (" True", True), ("false", False), ("soon", False)])
def test_an_annotation_drains_a_pod(text, drains):
    ready = ReadyPods(SETTINGS)
    ready.update(pod())
    assert (ready.update(pod(drain=text)), ready.specs()[0].drain) == (drains, drains)


@pytest.mark.parametrize(
    ("label", "annotations", "roles"),
    [
        (None, {}, ["both"]),
        (None, {"role": " Prefill"}, ["prefill"]),
        ("decode", {}, ["decode"]),
        ("encode-prefill", {}, ["prefill"]),
        ("prefill-decode", {}, ["both"]),
        ("encode", {}, []),
        ("prefill", {"role": "both"}, ["both"]),
        ("prefill", {"role": "fast"}, ["prefill"]),
    ],
)
def test_the_role_comes_from_the_annotation_or_else_from_the_label_of_llm_d(label, annotations, roles):
    labels = {"llm-d.ai/role": label} if label else {}
    assert [spec.role for spec in specs_of(pod(labels=labels, **annotations))] == roles


def test_only_a_label_that_names_no_role_is_warned_of(caplog):
    labels = ("prefill-decode", "Both", "", "prefil")
    assert [specs_of(pod(labels={"llm-d.ai/role": label}))[0].role for label in labels] == ["both"] * 4
    (warning,) = caplog.messages
    assert warning.endswith("not 'prefil'")


def test_every_rank_needs_a_port():
    assert specs_of(pod(replay_port="65534", ranks="2"))[0].replay.address.port == 65534
    assert specs_of(pod(replay_port="65535", ranks="2"))[0].replay is None


def test_the_newest_pod_owns_an_address_in_any_order():
    old, new = pod("old"), pod("new", created="2026-01-02T00:00:00Z")
    assert [spec.instance for spec in (*specs_of(old, new), *specs_of(new, old))] == ["new", "new"]


def test_pods_on_the_host_network_share_an_ip():
    assert [spec.id for spec in specs_of(pod("a"), pod("b", port="8001"))] == ["10.0.0.1:8000", "10.0.0.1:8001"]


def test_an_update_says_whether_it_changed_anything():
    ready = ReadyPods(SETTINGS)
    assert [ready.update(each) for each in (pod(), pod(), pod(ranks="2"))] == [True, False, True]
    assert [ready.update(pod(), deleted=True) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "selector", ["app", "!app", "app=", "app==a, tier != b", "llm-d.ai/inference-serving=true", "a notin (x,y),b in(z)"]
)
def test_kubernetes_selectors_are_taken(selector):
    assert DiscoverySettings(selector=selector).selector == selector


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"selector": ""}, "--selector takes a label selector"),
        ({"selector": "app: vllm"}, "--selector takes a label selector"),
        ({"selector": "app=vllm,"}, "--selector takes a label selector"),
        ({"selector": "app", "namespace": "*"}, "one Kubernetes namespace"),
        ({"namespace": "llm"}, "need --selector"),
        ({"pod_port": 70000}, "--pod-port is at most 65535"),
        ({"pod_events_port": 65535, "pod_ranks": 2}, "--pod-events-port is at most 65534"),
        ({"pod_ranks": 257}, "--pod-ranks is at most 256"),
        ({"dns": (PodSpec.parse("http://a:1,events=tcp://b:2"),)}, "must have the same host name"),
    ],
)
def test_bad_settings_name_their_flag(options, message):
    with pytest.raises(UsageError, match=message):
        DiscoverySettings(**options)

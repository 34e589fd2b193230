import pytest

from warmpod_indexer.pods import PodSpec


def test_a_pod_with_every_part():
    pod = PodSpec.parse("http://[::1]:8000, events=tcp://[::1]:5557,replay=tcp://[::1]:5600,ranks=2, Role=Prefill")
    assert (pod.id, str(pod.events), str(pod.replay)) == ("[::1]:8000", "tcp://[::1]:5557", "tcp://[::1]:5600")
    assert (pod.ranks, pod.role, PodSpec.parse("http://host").role) == (2, "prefill", "both")


@pytest.mark.parametrize(
    ("text", "url"),
    [("http://host", "http://host:80"), ("https://host/", "https://host:443"), ("http://host:1/v1", "http://host:1")],
)
def test_a_base_url_from_an_openai_client_will_do(text, url):
    assert PodSpec.parse(text).url == url


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("host:8000", "starts with http://"),
        ("http://host:1,event=tcp://host:2", "expected events=ENDPOINT"),
        ("http://host:1,events=host:2", "expected tcp://HOST:PORT"),
        ("http://host:1,events=tcp://*:2", "needs a host, as in events=tcp://host:2"),
        ("http://host:1,events=tcp://host:2,replay=tcp://*:3", "replay=tcp://host:3"),
        ("http://host:1,drain=soon", "drain=true"),
        ("http://host:1,role=encode", r"role=prefill\|decode\|both"),
        ("http://host:1,ranks=0", "ranks=1.."),
        ("http://host:1,ranks=2,ranks=3", "given twice"),
    ],
)
def test_a_wrong_pod_is_refused_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        PodSpec.parse(text)

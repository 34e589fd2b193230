import pytest

from warmpod_proto.runtime.addresses import Address, Endpoint


@pytest.mark.parametrize("text", ["127.0.0.1:80", "[::1]:8000", "vllm-0.models.svc:65535"])
def test_an_address_prints_as_it_was_typed(text):
    assert str(Address.parse(text)) == text
    assert str(Endpoint.parse(f"tcp://{text}")) == f"tcp://{text}"


@pytest.mark.parametrize("text", ["", "80", "host", "host:", "host:65536", "::1:80", "http://host:80", "a b:80"])
def test_a_wrong_address_is_refused_with_the_right_form(text):
    with pytest.raises(ValueError, match="expected HOST:PORT"):
        Address.parse(text)
    with pytest.raises(ValueError, match="expected tcp://HOST:PORT"):
        Endpoint.parse(f"tcp://{text}")


def test_a_rank_adds_to_the_port():
    assert str(Endpoint.parse("tcp://host:5557").for_rank(3)) == "tcp://host:5560"

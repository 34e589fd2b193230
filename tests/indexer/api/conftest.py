import pytest

from tests.support.central_indexer import CentralIndexer, stored
from warmpod_indexer.tokens.demo import demo_tokenizer


@pytest.fixture(scope="package")
def indexer():
    """Pods a, b and c serve `demo`, whose tokens are bytes. Pod x serves a model with no tokenizer."""
    text = b"The quick brown fox!"
    chat = demo_tokenizer().encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    with CentralIndexer("--max-body-bytes", 100_000, "--max-prompt-tokens", 1000) as started:
        started.wait()
        started.publish("a:1", "demo", stored(text[:8]), stored(text[:12], adapter="sql"), stored(chat))
        started.publish("b:1", "demo", stored(text), stored(text[:4], salt="pepper"))
        started.publish("c:1", "demo", stored(b"something else"), stored(text[:8], adapter="cold", medium="CPU"))
        started.publish("x:1", "opaque", stored(range(8)))
        yield started

import pytest

from tests.indexer.index.publisher import Publisher
from warmpod_indexer import kernel
from warmpod_indexer.kernel import twin


@pytest.fixture(params=["native", "twin"])
def each_kernel(request, monkeypatch):
    if request.param == "twin":
        for name in kernel.__all__:
            if name != "NATIVE":
                monkeypatch.setattr(kernel, name, getattr(twin, name))


@pytest.fixture
def pod(each_kernel):
    return Publisher()

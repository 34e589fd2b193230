"""`Matrix` relies on private operators of torch. These tests fail when a release drops or changes them."""

import pytest
import torch

from warmpod_worker.model.matrix import Matrix


@pytest.mark.parametrize("shared", [False, True])
def test_onednn_is_used_on_x86_and_gives_the_public_product(shared):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(48, 32), torch.randn(48), torch.randn(5, 32)
    with torch.profiler.profile() as profile:
        product = Matrix(weight, bias, shared=shared)(x)
    torch.testing.assert_close(product, torch.nn.functional.linear(x, weight, bias))
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert ("mkldnn::_linear_pointwise" in {event.name for event in profile.events()}) == on_x86

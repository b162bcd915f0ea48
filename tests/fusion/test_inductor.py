"""torch.compile(model, backend="triops")."""

import copy
import functools

import pytest
import torch

from tests.fusion.models import compare_with_stock, make_images, make_resnet, run_step
from tests.fusion.test_patterns import Pattern, share_layer
from tests.support import count_kernel_calls


def compile_model(model, **options):
    return torch.compile(model, backend="triops", fullgraph=True, options=options)


def count_saved_bytes(call, x):
    output = call(x.detach().requires_grad_().clone())
    return sum({each.data_ptr(): each.nbytes for each in output.grad_fn.saved_tensors}.values())


def test_results_and_memory(kernels):
    model = make_resnet(kernels.device, block_count=3, width=8)
    x = make_images(kernels.device, shape=(8, 3, 24, 24))
    saved_bytes, call_counts = [], []
    for save_memory in (False, True):
        torch.compiler.reset()
        fused = compare_with_stock(
            model, [x, x + 1], lambda each, it=save_memory: compile_model(each, save_memory=it)
        )
        call = compile_model(fused, save_memory=save_memory)
        saved_bytes.append(count_saved_bytes(call, x))
        step = functools.partial(run_step, fused, x, call)
        call_counts.append(count_kernel_calls(kernels.device, step))
    assert call_counts == [2 * 10, 2 * 10 + 6]
    assert saved_bytes[1] < 0.6 * saved_bytes[0]


def test_shared_layer_and_the_strides_of_results(kernels):
    def function(m, x):
        return m.other(m.conv(share_layer(m, x))).relu()

    model, x = Pattern(function).to(kernels.device, torch.float64), make_images(kernels.device)
    fused = compare_with_stock(model, [x], compile_model)
    assert compile_model(fused)(x.clone().requires_grad_().clone()).is_contiguous()


def test_inference_is_left_to_inductor(kernels):
    model, x = make_resnet(kernels.device, block_count=1).eval(), make_images(kernels.device)
    call = compile_model(copy.deepcopy(model))
    with torch.no_grad():
        torch.testing.assert_close(call(x), model(x))
        assert count_kernel_calls(kernels.device, lambda: call(x)) == 0


def test_invalid_option():
    with pytest.raises(RuntimeError, match="save_memory: expected True or False, got 'yes'"):
        compile_model(torch.sin, save_memory="yes")(torch.ones(1))

"""One read of the parameters serves a forward pass, and is never used once it may be stale."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from inplace_abn import InPlaceABN, _forward_pass, _invertibility, inplace_abn
from tests.comparisons import (
    TwoBranches,
    assert_gradients_within_bounds,
    check_step,
    make_non_invertible,
)


@pytest.fixture
def device(kernels, monkeypatch):
    """The CPU follows the GPU's protocol, so that CI covers it."""
    monkeypatch.setattr(_forward_pass, "needs_transfer", lambda x: True)
    return kernels.device


def set_read_arrival(monkeypatch, has_arrived):
    monkeypatch.setattr(_invertibility._Snapshot, "is_ready", lambda _: has_arrived)


@pytest.fixture(params=[0, 0.5, 1], ids=["no layer deferred", "one deferred", "both deferred"])
def model(request, device, monkeypatch):
    """A model that has run before."""
    monkeypatch.setattr(_invertibility, "_DEFERRED_SHARE", request.param)
    if request.param > 0:
        set_read_arrival(monkeypatch, False)
    model = TwoBranches().to(device)
    for _ in range(3):
        check_step(model)
    return model


def count_reads(function):
    """Leaves out verification, which passes a margin."""
    evaluate = _invertibility._Snapshot.evaluate
    with mock.patch.object(_invertibility._Snapshot, "evaluate", autospec=True) as spy:
        spy.side_effect = evaluate
        function()
    return sum(len(call.args) == 1 for call in spy.call_args_list)


def edit_by_assignment(layer):
    layer.weight, layer.bias = (nn.Parameter(each.detach().clone()) for each in layer.parameters())
    make_non_invertible(layer)


def edit_by_rebinding_data(layer):
    layer.weight.data = layer.weight.data.clone()
    make_non_invertible(layer)


def edit_by_loading(layer):
    source = copy.deepcopy(layer)
    make_non_invertible(source)
    layer.load_state_dict(source.state_dict())


def edit_by_fused_optimizer(layer):
    target = copy.deepcopy(layer)
    make_non_invertible(target)
    for parameter, value in zip(layer.parameters(), target.parameters(), strict=True):
        parameter.grad = (parameter - value).detach()
    torch.optim.SGD(layer.parameters(), lr=1, fused=True).step()


RECORDED_EDITS = [edit_by_assignment, edit_by_rebinding_data, edit_by_loading]


@pytest.mark.parametrize("edit", [make_non_invertible, edit_by_fused_optimizer, *RECORDED_EDITS])
@pytest.mark.parametrize("skips_backward", [False, True])
def test_the_next_call_sees_an_edit(model, edit, skips_backward):
    if skips_backward:
        model(torch.randn(4, 4, 2, 2, device=model.layer.weight.device).bfloat16())
    edit(model.layer)
    check_step(model)


@pytest.mark.parametrize("edit", RECORDED_EDITS)
def test_an_edit_during_the_forward_pass(model, edit):
    model.first.register_forward_hook(lambda *_: edit(model.layer))
    check_step(model)


def test_an_edit_through_data_in_the_layers_pre_hook(model):
    model.layer.register_forward_pre_hook(lambda layer, _: make_non_invertible(layer))
    check_step(model)


def test_an_edit_through_data_between_two_calls_of_layers(model):
    def call_layers(x):
        output = model.first(x.detach().clone())
        make_non_invertible(model.layer)
        return output, model.layer(x.clone())

    check_step(model, call_layers)


def test_an_edit_through_data_during_the_forward_pass_is_reported(model):
    model.first.register_forward_hook(lambda *_: make_non_invertible(model.layer))
    x = torch.randn(4, 4, 2, 2, device=model.layer.weight.device).bfloat16()
    with pytest.raises(RuntimeError, match=r"modified through \.data.*keep_input=True"):
        for _ in range(2):  # A GPU that is behind the host reports it in the next step.
            sum(model(x)).sum().backward()


def test_a_traceback_does_not_extend_a_failed_pass(model):
    failing_hook = model.first.register_forward_hook(lambda *_: 1 / 0)
    with failing_hook, pytest.raises(ZeroDivisionError) as failure:
        check_step(model)
    make_non_invertible(model.layer)
    check_step(model)
    assert failure.tb is not None  # It has kept the failed pass's frames alive.


def test_a_step_reads_once(model):
    make_non_invertible(model.layer)
    assert count_reads(lambda: check_step(model)) == 1


class FunctionalLayer(InPlaceABN):
    def forward(self, x):
        return inplace_abn(x, self.weight, self.bias, None, None, activation=self.activation)


def test_one_read_serves_functions_shared_layers_and_several_settings(model):
    shared = InPlaceABN(4)
    layers = [shared, FunctionalLayer(4, activation="identity"), InPlaceABN(4).half(), shared]
    layers[2].bias = None
    model.first = nn.Sequential(*(each for layer in layers for each in (nn.Hardtanh(), layer)))
    model.to(model.layer.weight.device)
    make_non_invertible(shared, 3)
    make_non_invertible(model.layer, 2)
    check_step(model)
    assert count_reads(lambda: check_step(model)) == 1


def test_a_model_that_trains_inside_its_forward_reads_after_each_backward(model):
    class Trainer(nn.Module):
        def forward(self):
            check_step(model)
            check_step(model)
            make_non_invertible(model.layer)
            check_step(model)

    Trainer()()


def test_parameters_whose_storage_is_freed_between_uses(model):
    values = model.layer.weight.detach().clone()
    values[1], model.layer.bias.data[1] = 1e-4, 0.5
    model.layer.weight.untyped_storage().resize_(0)

    def unshard(*_):
        model.layer.weight.untyped_storage().resize_(values.nbytes)
        model.layer.weight.data.copy_(values)

    model.first.register_forward_hook(unshard)
    check_step(model)


@pytest.mark.parametrize("mode", ["no_grad", "frozen", "keep_input"])
def test_calls_that_invert_nothing_read_nothing(model, mode):
    x = torch.randn(4, 4, 2, 2, device=model.layer.weight.device, requires_grad=True)
    if mode == "frozen":
        model.eval().requires_grad_(False)
    if mode == "keep_input":
        model.first.keep_input = model.layer.keep_input = False
    with torch.set_grad_enabled(mode != "no_grad"):
        assert count_reads(lambda: model(x)) == 0


def test_a_deleted_model_is_freed(model):
    reference_model = copy.deepcopy(model)
    for _ in range(2):
        check_step(reference_model)
    storage = weakref.ref(reference_model.layer.weight.untyped_storage())
    del reference_model
    gc.collect()
    assert storage() is None


class Chain(nn.Sequential):
    """Eight layers of equal size, of which the first two may be deferred."""

    def __init__(self, device):
        layers = [InPlaceABN(4).to(device) for _ in range(8)]
        super().__init__(*(each for layer in layers for each in (nn.Hardtanh(-9, 9), layer)))
        self.layers = layers
        self.x = torch.randn(16, 4, 6, 6, device=device).bfloat16().requires_grad_()

    def compute_gradients(self):
        return torch.autograd.grad(self(self.x), [self.x, *self.parameters()], self.x.detach())

    def list_input_copies(self):
        """Which layers hold a copy of their input when they return, and when the model does."""
        outputs, has_copy_on_return = [], []

        def has_copy(output):
            input_copy = output.grad_fn.saved_tensors[4]
            return input_copy is not None and input_copy.numel() > 0

        def record_output(layer, inputs, output):
            outputs.append(output)
            has_copy_on_return.append(has_copy(output))

        with contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(record_output))
            self(self.x)
        flags = has_copy_on_return, map(has_copy, outputs)
        return [[index for index, flag in enumerate(each) if flag] for each in flags]


@pytest.fixture
def chain(device, monkeypatch):
    """It has run before, and its reads arrive only when a layer waits."""
    set_read_arrival(monkeypatch, False)
    chain = Chain(device)
    chain.compute_gradients()
    return chain


def test_deferred_layers_free_their_copies_during_the_forward_pass(chain):
    assert chain.list_input_copies() == [[0, 1], []]


def test_a_layer_with_a_non_invertible_channel_keeps_its_copy_for_one_step(chain):
    make_non_invertible(chain.layers[1])
    assert chain.list_input_copies() == [[0, 1], [1]]
    assert chain.list_input_copies() == [[0], []]
    chain.layers[1].reset_parameters()
    chain.compute_gradients()
    assert chain.list_input_copies() == [[0, 1], []]


def test_no_layer_is_deferred_once_the_read_has_arrived(chain, monkeypatch):
    set_read_arrival(monkeypatch, True)
    assert chain.list_input_copies() == [[], []]


def test_no_layer_is_deferred_under_saved_tensor_hooks(chain):
    with torch.autograd.graph.save_on_cpu():
        assert chain.list_input_copies() == [[], []]


def test_layers_that_the_previous_pass_skipped_do_not_raise_the_deferred_share(chain):
    for layer in chain.layers[4:]:
        layer.keep_input = False
    chain.compute_gradients()
    assert chain.list_input_copies() == [[0], []]


@pytest.mark.parametrize("channel_count", [0, 1, 4])
def test_deferral_gives_the_same_bits(chain, monkeypatch, channel_count):
    for channel in range(channel_count):
        make_non_invertible(chain.layers[0], channel)
    actual = chain.compute_gradients()
    set_read_arrival(monkeypatch, True)
    assert all(map(torch.equal, actual, chain.compute_gradients()))


def test_a_failed_pass_frees_its_copies(chain):
    storages = []

    def raise_error(layer, inputs, output):
        storages.append(weakref.ref(output.grad_fn.saved_tensors[4].untyped_storage()))
        raise ZeroDivisionError

    chain.layers[0].register_forward_hook(raise_error)
    with contextlib.suppress(ZeroDivisionError):
        chain(chain.x)
    assert storages[0]() is None


def test_a_cuda_graph_replays_with_any_parameters(cuda):
    layer = InPlaceABN(4).cuda()
    x = torch.randn(16, 4, 6, 6, device="cuda").bfloat16().requires_grad_()

    def run_step():
        x.grad = layer.weight.grad = layer.bias.grad = None
        layer(x.clone()).backward(x.detach())

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    graph.replay()
    make_non_invertible(layer)
    graph.replay()
    assert_gradients_within_bounds(layer, x, x)

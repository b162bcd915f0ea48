"""The layers' state, constructors and conversions."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import inplace_abn
from inplace_abn import ABN, InPlaceABN, InPlaceABNSync, to_batchnorm
from tests.comparisons import compute_abn_reference, make_random_layer
from tests.support import assert_close, assert_identical

every_kind = pytest.mark.parametrize("kind", [ABN, InPlaceABN, InPlaceABNSync])


@every_kind
@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_follow_batch_norm(target, kind, momentum):
    layer = kind(3, momentum=momentum).to(target.device)
    stock = nn.BatchNorm2d(3, momentum=momentum).double()
    for step, training in enumerate([True, True, False, True]):
        x = torch.randn(4, 3, 50, 50) * (step + 1) + step
        stock.train(training)(x.double())
        layer.train(training)(x.to(target.device))
    assert list(layer.state_dict()) == list(stock.state_dict())
    assert layer.num_batches_tracked == 3
    assert_close(layer.running_mean, stock.running_mean)
    assert_close(layer.running_var, stock.running_var)


def test_running_statistics_with_gaps(target):
    both = torch.tensor([[0.0, 1.0]] * 3, device=target.device)
    x = torch.randn(9, 3, device=target.device)
    expected = torch.stack([x.mean(0), x.var(0)], dim=1)
    inplace_abn.inplace_abn(x, None, None, both[:, 0], both[:, 1], momentum=1.0)
    assert_close(both, expected)


def test_attributes_are_read_at_call_time(target):
    layer = InPlaceABN(3).to(target.device)
    layer(torch.randn(5, 3, device=target.device))
    layer.activation, layer.activation_param, layer.momentum = "elu", 0.7, 1.0
    layer.weight = nn.Parameter(torch.full((3,), 2.0, device=target.device))
    x = torch.randn(5, 3, device=target.device)
    expected = compute_abn_reference(layer, x)[0]
    assert_close(layer(x.clone()), expected)
    assert_close(layer.running_mean, x.mean(0))


@every_kind
def test_older_spellings(kind):
    def settings(layer):
        return layer.track_running_stats, layer.activation, layer.activation_param

    assert settings(kind(3, 1e-5, 0.1, True, "elu", 0.5)) == (True, "elu", 0.5)
    assert settings(kind(3, 1e-5, 0.1, True, "elu", activation_param=0.5)) == (True, "elu", 0.5)
    assert settings(kind(3, 1e-5, 0.1, True, False, "elu", 0.5)) == (False, "elu", 0.5)
    assert settings(kind(3, slope=0.2)) == (True, "leaky_relu", 0.2)
    assert settings(kind(3, activation="elu", slope=0.01)) == (True, "elu", 1.0)
    x = torch.randn(6, 3)
    assert_identical(
        kind(3, activation="none")(x.clone()), kind(3, activation="identity")(x.clone())
    )


def test_the_group_comes_last_in_both_orders():
    group = object()
    assert InPlaceABNSync(3, 1e-5, 0.1, True, True, "elu", 1.0, group).group is group
    assert InPlaceABNSync(3, 1e-5, 0.1, True, "elu", 1.0, group).group is group


@every_kind
@pytest.mark.parametrize("with_counter", [True, False])
def test_checkpoints_load_strictly(kind, with_counter):
    state = nn.Sequential(make_random_layer(nn.BatchNorm2d, 3, "cpu")).state_dict()
    if not with_counter:
        del state["0.num_batches_tracked"]
    keys = list(state)
    model = nn.Sequential(kind(3))
    model.load_state_dict(state)
    assert list(state) == keys
    assert_identical(model[0].running_var, state["0.running_var"])


@every_kind
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("stock", "shape"),
    [(nn.BatchNorm1d, (9, 5)), (nn.BatchNorm2d, (3, 5, 4, 4)), (nn.BatchNorm3d, (2, 5, 3, 3, 3))],
)
def test_conversion_round_trip(target, kind, training, stock, shape):
    bn = make_random_layer(stock, 5, target.device).train(training)
    layer = kind.from_batchnorm(copy.deepcopy(bn), "elu", 0.5)
    back = to_batchnorm(nn.Sequential(layer))
    x = torch.randn(shape, device=target.device)
    expected = nn.functional.elu(bn(x), 0.5)
    assert_close(layer(x.clone()), expected)
    assert_close(back(x), expected)
    assert all(type(module).__module__.startswith("torch.nn") for module in back.modules())
    for name, value in bn.state_dict().items():
        assert_close(back[0][0].state_dict()[name].double(), value, 1e-6)


@every_kind
def test_an_optimizer_made_before_conversion_trains_the_layer(kind):
    bn = nn.BatchNorm1d(3)
    optimizer = torch.optim.SGD(bn.parameters(), 0.1)
    layer = kind.from_batchnorm(bn)
    layer(torch.randn(9, 3)).sum().backward()
    optimizer.step()
    assert layer.bias.all() and layer.running_mean is bn.running_mean


@every_kind
def test_conversion_rejects_what_it_would_drop(kind):
    class Doubled(kind):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(kind):
        pass

    timm_layers = pytest.importorskip("timm.layers")
    with pytest.raises(ValueError, match="BatchNormAct2d, which overrides forward"):
        kind.from_batchnorm(timm_layers.BatchNormAct2d(3))
    with pytest.raises(ValueError, match="Doubled, which overrides forward"):
        to_batchnorm(nn.Sequential(Doubled(3)))
    with pytest.raises(ValueError, match="computed, as by pruning"):
        kind.from_batchnorm(prune.l1_unstructured(nn.BatchNorm2d(3), "weight", 1))
    assert isinstance(to_batchnorm(Renamed(3)), nn.Sequential)


@every_kind
def test_zero_eps_is_rejected_only_for_batch_statistics(target, kind):
    layer, x = kind(4, eps=0.0).to(target.device), torch.ones(3, 4, device=target.device)
    with pytest.raises(ValueError, match="eps: expected a positive number in training, got 0"):
        layer(x)
    assert layer.num_batches_tracked == 0
    assert_identical(layer.eval()(x.clone()), x)


def test_to_batchnorm_folds_the_absolute_value_and_leaves_the_model():
    layer = make_random_layer(InPlaceABN, 5, "cpu").eval()
    weight = layer.weight.clone()
    x = torch.randn(4, 5, 6)
    expected = layer(x.clone())
    assert_close(to_batchnorm(layer)(x), expected)
    assert_identical(layer.weight, weight)


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "relu", "identity"])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_abn_can_be_scripted(activation, options):
    layer = make_random_layer(ABN, 3, "cpu", activation=activation, **options)
    scripted = torch.jit.script(copy.deepcopy(layer))
    for training in (True, True, False):
        x = torch.randn(5, 3, 4)
        assert_close(scripted.train(training)(x), layer.train(training)(x))


@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "relu", "identity"])
def test_the_output_of_abn_may_be_edited(target, activation):
    layer = make_random_layer(ABN, 3, target.device, activation=activation)
    x = torch.randn(9, 3, device=target.device, requires_grad=True)
    expected, references = compute_abn_reference(layer, x)
    layer(x).mul_(3).square().sum().backward()
    (expected * 3).square().sum().backward()
    assert_close(layer.weight.grad, references[1].grad, 1e-5)


@every_kind
def test_deepcopy_and_pickle(target, kind):
    layer = make_random_layer(kind, 3, target.device)
    x = torch.randn(5, 3, device=target.device)
    for _ in range(2):
        layer(x.clone())
        for reference_model in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert_identical(reference_model.running_mean, layer.running_mean)
    assert_identical(reference_model(x.clone()), layer(x.clone()))


def test_the_originals_import_paths():
    from inplace_abn.abn import InPlaceABNSync as layer
    from inplace_abn.functions import inplace_abn_sync
    from inplace_abn.group import active_group

    assert (layer, active_group) == (InPlaceABNSync, inplace_abn.active_group)
    assert inplace_abn_sync is inplace_abn.inplace_abn_sync
    assert isinstance(inplace_abn.__version__, str)

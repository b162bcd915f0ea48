"""Checkpoints of other layers and of earlier releases load with the meaning that they had."""

import copy
import pickle
import pickletools
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call

from inplace_abn import ABN, InPlaceABN, InPlaceABNSync
from tests.comparisons import make_random_layer
from tests.support import ROOT, assert_close, assert_identical

pytestmark = pytest.mark.filterwarnings("error:This checkpoint has negative")


@pytest.fixture
def format1():
    return torch.load(ROOT / "tests/data/format1.pt", weights_only=False)


def assert_format1_outputs(model, format1, device):
    model.to(device).eval()
    for name, expected in format1["outputs"].items():
        assert_close(model[name](format1["input"].to(device, copy=True)), expected)
    state = model.state_dict()
    assert list(state) == list(format1["state_dict"])
    for key, expected in format1["state_dict"].items():
        assert_identical(state[key], expected)


def test_format1_state_dict_loads(target, format1):
    model = nn.ModuleDict(
        {
            "abn": ABN(6, activation="relu"),
            "absolute": InPlaceABN(6),
            "signed": InPlaceABN(6),
            "sync": InPlaceABNSync(6, activation="elu", activation_param=1.0),
        }
    )
    with pytest.warns(UserWarning, match="negative"):  # Format 1 doesn't mark unsigned layers.
        model.load_state_dict(format1["state_dict"])
    assert_format1_outputs(model, format1, target.device)


def test_format1_pickle_loads_and_trains(target, format1):
    model = format1["modules"]
    assert_format1_outputs(model, format1, target.device)
    assert_format1_outputs(pickle.loads(pickle.dumps(model)), format1, target.device)
    assert [model[name].keep_input for name in ("absolute", "sync")] == ["auto", True]
    for layer in model.train().values():
        layer(format1["input"].to(target.device, copy=True)).square().sum().backward()
        assert layer.weight.grad.isfinite().all() and layer.num_batches_tracked == 4
    rois = torch.tensor([[0, 0, 0, 2, 2.0]])
    pool, mmcv_pool, sample = format1["stateless"]
    assert pool(format1["input"], rois).shape == (1, 6, 2, 3)
    assert mmcv_pool(format1["input"], rois).shape == (1, 6, 2, 2)
    assert sample(torch.zeros(4, 1, 3), format1["input"][..., None]).shape == (4, 1, 8, 6)


def test_a_new_pickle_names_only_public_classes(format1):
    for layer in format1["modules"].train().values():
        layer(format1["input"].clone())
    data = pickle.dumps(format1["modules"], protocol=2)
    names = {name for opcode, name, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    assert {name for name in names if "abn" in name or "triops" in name} == {
        f"inplace_abn.abn {kind.__name__}" for kind in (ABN, InPlaceABN, InPlaceABNSync)
    }


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
def test_a_checkpoint_without_the_batch_count_leaves_it(kind):
    layer = kind(3)
    layer.num_batches_tracked.fill_(7)
    layer.load_state_dict({}, strict=False)
    assert layer.num_batches_tracked == 7


def test_a_signed_layer_marks_its_checkpoint():
    state = InPlaceABN(3, signed_weight=True).state_dict()
    assert set(state) - set(InPlaceABN(3).state_dict()) == {"signed_weight"}
    ABN(3).load_state_dict(state)


@pytest.mark.parametrize("requested", [None, False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_the_sign_follows_the_latest_checkpoint_unless_requested(requested, assign):
    layer = InPlaceABN(3, signed_weight=requested)
    layer.load_state_dict(InPlaceABN(3, signed_weight=True).state_dict(), assign=assign)
    layer.load_state_dict({}, strict=False)
    assert layer.signed_weight
    layer = copy.deepcopy(layer)
    layer.load_state_dict(nn.BatchNorm1d(3).state_dict(), assign=assign)
    assert bool(layer.signed_weight) == bool(requested)
    assert ("signed_weight" in layer.state_dict()) == bool(requested)


def test_signed_weight_can_be_assigned():
    layer, x = InPlaceABN(3, activation="identity"), torch.randn(9, 3)
    layer.weight.data.fill_(-1)
    unsigned = layer(x.clone())
    layer.signed_weight = True
    assert_close(layer(x.clone()), -unsigned, 2e-5)
    layer.signed_weight = False
    assert_identical(layer(x.clone()), unsigned)


@pytest.mark.parametrize("source_is_signed", [False, True])
@pytest.mark.parametrize("make_layer", [ABN, lambda size: InPlaceABN(size, signed_weight=True)])
def test_an_in_place_checkpoint_keeps_its_outputs(tmp_path, source_is_signed, make_layer):
    source = nn.Sequential(make_random_layer(InPlaceABN, 16, "cpu", signed_weight=source_is_signed))
    torch.save(source.state_dict(), tmp_path / "state.pt")
    model, x = nn.Sequential(make_layer(16)), torch.randn(9, 16)
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_close(model(x.clone()), source(x.clone()))


def test_an_ambiguous_checkpoint_warns_once_and_keeps_the_absolute_value():
    stock = nn.Sequential(*(make_random_layer(nn.BatchNorm1d, 16, "cpu") for _ in range(3)))
    model = nn.Sequential(*(InPlaceABN(16) for _ in range(3)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.load_state_dict(stock.state_dict())
    (warning,) = caught
    assert all(text in str(warning.message) for text in ("abs(weight)", "signed_weight=True"))
    assert not model[0].signed_weight
    assert_identical(model[0].weight, stock[0].weight)


@pytest.mark.parametrize("signed_weight", [False, True])
def test_an_explicit_choice_or_our_own_checkpoint_gives_no_warning(signed_weight):
    state = make_random_layer(nn.BatchNorm1d, 16, "cpu").state_dict()
    chosen, default = InPlaceABN(16, signed_weight=signed_weight), InPlaceABN(16)
    chosen.load_state_dict(state)
    default.load_state_dict(chosen.state_dict())
    assert bool(default.signed_weight) == signed_weight
    assert_identical(default.weight, state["weight"])


def test_functional_call_takes_a_signed_state_dict(target):
    layer = make_random_layer(InPlaceABN, 16, target.device, signed_weight=True).eval()
    x = torch.randn(9, 16, device=target.device)
    for module in (layer, InPlaceABN(16).eval()):
        assert_close(functional_call(module, layer.state_dict(), x.clone()), layer(x.clone()))


def test_transformers_loads_a_signed_layer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "signed_abn"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.norm = InPlaceABN(16, signed_weight=True)
            self.post_init()

    model, x = Model(Config()).eval(), torch.randn(9, 16)
    model.norm.weight.data.normal_()
    model.save_pretrained(tmp_path)
    assert_identical(Model.from_pretrained(tmp_path).norm(x.clone()), model.norm(x.clone()))

"""What the pass fuses, and that whatever it leaves stays right."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from inplace_abn import explain_fusion, fuse_batchnorm
from tests.fusion.models import compare_with_stock, make_images, randomize_layers
from tests.support import assert_close, both_layouts, to_layout


class Pattern(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.bn, self.other = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.bn1d, self.bn3d = nn.BatchNorm1d(6), nn.BatchNorm3d(3, affine=False)
        self.untracked = nn.BatchNorm2d(3, track_running_stats=False)
        self.conv, self.expansion = nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 6, 1)

    def forward(self, x):
        return self.function(self, x)


def add_in_place(m, x):
    y = m.bn(x.sin())
    y += x
    y.relu_()
    return y * 2


def overwrite_residual(m, x):
    shortcut = x.sin()
    shortcut += m.bn(x)
    return shortcut.relu()


def overwrite_shared_residual(m, x):
    shortcut = x.sin()
    view = shortcut.flatten(2)
    shortcut += m.bn(x)
    return shortcut.relu(), view * 2


def overwrite_slice(m, x):
    whole = torch.cat([x, x])
    shortcut = whole[: len(x)]
    shortcut += m.bn(x)
    return whole * 2


def add_frozen_layer(m, x):
    constant = x.detach().sin()
    y = (F.batch_norm(constant, None, None, training=True) + m.conv(x)).relu()
    return y * constant.mul_(2)


def add_three_layers(m, x):
    identity = m.untracked(x)
    y = m.bn(m.conv(x)) + m.other(x.sin())
    y += identity
    return y.relu()


def use_twice(m, x):
    y = m.bn(x)
    return y.relu() * y


def return_intermediate(m, x):
    y = m.bn(x)
    return y.relu(), y


def alias_in_place_result(m, x):
    y = m.bn(x)
    view = y.flatten(2)
    y.relu_()
    return view * 2


def modify_residual_later(m, x):
    shortcut = x.sin()
    y = F.silu(m.bn(x) + shortcut)
    return y, shortcut.mul_(2)


def modify_residual_before_addition(m, x):
    shortcut = x.sin()
    y = m.bn(x)
    shortcut.mul_(2)
    return (y + shortcut).relu()


def modify_block_output(m, x):
    y = m.bn(x.sin()) + x
    first = y + 1
    y.mul_(2)
    return first * y


def read_block_output_twice(m, x):
    y = (m.bn(x.sin()) + x).relu()
    return m.other(m.conv(y)) + y


def share_layer(m, x):
    y = m.bn(x.sin())
    y += m.bn(x.cos())
    return y.relu()


def drop_path(m, x):
    return (m.bn(x.sin()) * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7) + x).relu()


def break_graph(m, x):
    y = m.bn(x).relu()
    torch._dynamo.graph_break()
    y = m.other(y)
    torch._dynamo.graph_break()
    return y.relu_()


def activate_without_gradient(m, x):
    y = m.bn(x)
    with torch.no_grad():
        y = y.relu()
    return y * x


def checkpoint_dropout(m, x):
    return checkpoint(lambda x: F.dropout(m.bn(x).relu()).square(), x, use_reentrant=False)


def checkpoint_selectively(m, x):
    saved_operators = [torch.ops.aten.convolution.default]
    return checkpoint(
        lambda x: (m.bn(m.conv(x)) + m.other(x)).relu(),
        x,
        use_reentrant=False,
        context_fn=functools.partial(create_selective_checkpoint_contexts, saved_operators),
    )


def checkpoint_counter(m, x):
    """It nests two checkpoints, and the inner one updates a buffer itself."""

    def run_inner(x):
        m.other.num_batches_tracked.add_(2)
        return m.bn(x).relu().square()

    def run_outer(x):
        return checkpoint(run_inner, x.sin(), use_reentrant=False).square()

    return checkpoint(run_outer, x, use_reentrant=False)


def checkpoint_aliased_counter(m, x):
    def run_layer(x):
        m.other.num_batches_tracked.detach().add_(2)
        return m.bn(x).relu().square()

    return checkpoint(run_layer, x, use_reentrant=False)


def use_every_activation(m, x):
    activations = (
        nn.ReLU6(),
        nn.GELU(),
        nn.Hardswish(inplace=True),
        nn.ELU(0.5),
        nn.LeakyReLU(0.2, inplace=True),
        nn.SiLU(),
    )
    return sum(activation(m.bn(x)) for activation in activations)


def recompute_everything(m, x):
    y = F.silu(m.bn(x))
    gated = y * y.mean((2, 3), keepdim=True).sigmoid()
    return torch.cat([m.expansion(gated), m.conv(y)], 1).square()


# The function, and for each batch norm in it what is fused with it.
PATTERNS = {
    function.__name__: (function, expected)
    for function, expected in [
        (add_in_place, ["add relu"]),
        (overwrite_residual, ["add relu"]),
        (overwrite_shared_residual, [""]),
        (overwrite_slice, [""]),
        (add_frozen_layer, [""]),
        (add_three_layers, ["add relu", "add", "add"]),
        (use_twice, [""]),
        (return_intermediate, [""]),
        (alias_in_place_result, [""]),
        (modify_residual_later, ["add"]),
        (modify_residual_before_addition, ["add relu"]),
        (modify_block_output, ["add"]),
        (read_block_output_twice, ["add relu", "add"]),
        (share_layer, ["add relu", "add relu"]),
        (drop_path, [""]),
        (break_graph, ["relu", ""]),
        (activate_without_gradient, [""]),
        (checkpoint_dropout, ["relu"]),
        (checkpoint_selectively, ["add relu"] * 2),
        (checkpoint_counter, ["relu"]),
        (checkpoint_aliased_counter, ["relu"]),
        (use_every_activation, ["relu6", "gelu", "hardswish", "elu", "leaky_relu", "silu"]),
        (recompute_everything, ["silu"]),
    ]
} | {
    "two layers added": (lambda m, x: (m.bn(x) + m.other(x.sin())).relu(), ["add relu"] * 2),
    "two layers added, GELU": (lambda m, x: F.gelu(m.bn(x) + m.other(x.sin())), ["", "add gelu"]),
    "broadcast addition": (lambda m, x: (m.bn(x) + x[:1]).relu(), [""]),
    "scaled addition": (lambda m, x: torch.add(m.bn(x), x, alpha=2).relu(), [""]),
    "other activations": (
        lambda m, x: F.gelu(m.bn(x), approximate="tanh") * F.hardtanh(m.other(x)),
        ["", ""],
    ),
    "other ranks": (
        lambda m, x: (m.bn1d(x.flatten(0, 2)).relu(), m.bn3d(x[..., None]).relu()),
        ["relu", "relu"],
    ),
    "transposed input": (
        lambda m, x: m.bn1d(x.flatten(1, 2).transpose(1, 2)).relu().reshape(-1),
        ["relu"],
    ),
    "functional": (
        lambda m, x: (F.batch_norm(x, None, None, training=True).relu(), m.untracked(x).relu()),
        ["relu", "relu"],
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(kernels, name):
    function, expected = PATTERNS[name]
    model = randomize_layers(Pattern(function)).to(kernels.device, torch.float64)
    inputs = [make_images(kernels.device) for _ in range(2)]
    report = explain_fusion(model, inputs[0])
    assert [" ".join(row.fused_operations) for row in report.rows] == expected
    assert all(row.uses_kernels for row in report.rows)
    # On CUDA, the stock Hardswish rounds 1/6 to float32.
    tolerance = 1e-7 if "hardswish" in expected and kernels.device == "cuda" else 1e-10
    compare_with_stock(model, inputs, fuse_batchnorm, tolerance)
    compare_with_stock(model, inputs, lambda it: fuse_batchnorm(it, save_memory=True), tolerance)


@pytest.mark.parametrize("frozen", [(), ("bn",), ("other",), ("bn", "other")], ids=str)
@both_layouts
def test_two_layers_added(kernels, layout, frozen):
    """The layer that comes first writes no output, unless their modes differ."""
    model = Pattern(lambda m, x: (m.bn(x) + m.other(m.conv(x))).relu())
    randomize_layers(model).to(kernels.device, torch.float64)
    for name in frozen:
        model.get_submodule(name).eval()
    x = to_layout(make_images(kernels.device, shape=(5, 3, 41, 37)) + 3, layout)
    assert explain_fusion(model, x).fused_fraction == (0.5 if len(frozen) == 1 else 1)
    fused = compare_with_stock(model, [x], fuse_batchnorm)
    with torch.inference_mode():
        assert_close(fused(x), model(x), 1e-10)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.bn(x).relu(),
        lambda m, x: (m.bn(x) + x).relu(),
        lambda m, x: (x + m.bn(x)).relu(),
        lambda m, x: m.other(x) + m.bn(x),
    ],
    ids=["alone", "residual second", "residual first", "two layers"],
)
def test_transposed_input_gives_the_stock_strides(kernels, function):
    model = randomize_layers(Pattern(function)).to(kernels.device, torch.float64)
    x = make_images(kernels.device).transpose(2, 3)
    assert all(row.uses_kernels for row in explain_fusion(model, x).rows)
    fused = compare_with_stock(model, [x], fuse_batchnorm)
    assert fused(x).stride() == model(x).stride()


def test_input_modified_before_the_addition(kernels):
    def function(m, x):
        shortcut = m.other(x)
        return (m.bn(x.mul_(2)) + shortcut).relu()

    model = randomize_layers(Pattern(function)).to(kernels.device, torch.float64)
    x, fused = make_images(kernels.device), fuse_batchnorm(copy.deepcopy(model))
    with torch.no_grad():
        assert_close(fused(x.clone()), model(x.clone()), 1e-10)


def test_timm_batchnorm_act(kernels):
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(nn.Conv2d(3, 4, 1), layers.BatchNormAct2d(4, act_layer="silu"))
    x = make_images(kernels.device)
    model.to(x)
    assert explain_fusion(model, x).fused_fraction == 1
    compare_with_stock(model, [x], fuse_batchnorm)

"""Small networks, and their comparison with and without fusion."""

import copy

import torch
from torch import nn

from tests.support import assert_close


def randomize_layers(model):
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.running_mean.uniform_(-0.5, 0.5)
            layer.running_var.uniform_(0.5, 2)
            if layer.weight is not None:
                layer.weight.data.uniform_(-2, 2)
                layer.bias.data.uniform_(-1, 1)
    return model


class Bottleneck(nn.Module):
    def __init__(self, input_channels, width):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(input_channels, width, 1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(inplace=True),
            nn.Conv2d(width, 4 * width, 1, bias=False),
            nn.BatchNorm2d(4 * width),
        )
        self.shortcut = nn.Identity()
        if input_channels != 4 * width:
            self.shortcut = nn.Sequential(
                nn.Conv2d(input_channels, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
            )

    def forward(self, x):
        output = self.body(x)
        output += self.shortcut(x)
        return output.relu_()


def make_resnet(device, dtype=torch.float64, block_count=2, width=4):
    blocks = [Bottleneck(4 * width if index else 3, width) for index in range(block_count)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return randomize_layers(model).to(device, dtype)


def make_images(device, dtype=torch.float64, shape=(4, 3, 6, 6)):
    return torch.randn(shape, device=device, dtype=dtype)


def run_step(model, x, call=None):
    """The outputs, gradients and buffers after one step."""
    torch.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    outputs = (model if call is None else call)(x.clone())
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    sum(output.sin().sum() for output in outputs).backward()
    gradients = [each.grad for each in (x, *model.parameters()) if each.grad is not None]
    return [*outputs, torch.cat([each.flatten() for each in gradients]), *model.buffers()]


def assert_same_results(actual, expected, tolerance=1e-10):
    for result, expected_result in zip(actual, expected, strict=True):
        assert result.dtype == expected_result.dtype
        assert_close(result, expected_result, tolerance)


def compare_with_stock(model, inputs, convert, tolerance=1e-10):
    """Run a step for each of `inputs`. convert(copy of the model) returns what to call."""
    converted = copy.deepcopy(model)
    call = convert(converted)
    for x in inputs:
        assert_same_results(run_step(converted, x, call), run_step(model, x), tolerance)
    return converted

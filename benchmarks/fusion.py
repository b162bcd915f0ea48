"""Times a step of whole networks: stock, compiled and fused."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import measure, report
from benchmarks.case import make_random_tensor
from inplace_abn import fuse_batchnorm
from triops.library import get_channels_last_format

MEMORY_BUDGET = 0.5
FORMS: dict[str, Callable[[nn.Module], Any]] = {
    "eager": lambda model: model,
    "fused": fuse_batchnorm,
    "fused, save_memory": functools.partial(fuse_batchnorm, save_memory=True),
    "compile": torch.compile,
    # The option is a default. It keeps Dynamo from reusing the graph that has no budget.
    "compile, budget": functools.partial(torch.compile, options={"max_autotune": False}),
    "triops": functools.partial(torch.compile, backend="triops"),
    "triops, save_memory": functools.partial(
        torch.compile, backend="triops", options={"save_memory": True}
    ),
}


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        pairs = list(zip((1, *widths), widths, strict=False))
        self.encoders = nn.ModuleList(self._make_block(*pair) for pair in pairs)
        self.upsamplers = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.decoders = nn.ModuleList(self._make_block(2 * a, a) for a, _ in pairs[:0:-1])
        self.head = nn.Conv3d(widths[0], 2, 1)

    @staticmethod
    def _make_block(input_channels: int, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (input_channels, width):
            convolution = nn.Conv3d(channels, width, 3, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm3d(width), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for encoder in self.encoders:
            x = encoder(nn.functional.max_pool3d(x, 2) if skips else x)
            skips.append(x)
        for upsampler, decoder, skip in zip(
            self.upsamplers, self.decoders, skips[-2::-1], strict=True
        ):
            x = decoder(torch.cat([skip, upsampler(x)], 1))
        return self.head(x)


class Network(NamedTuple):
    name: str  # torchvision's, or else timm's.
    shape: tuple[int, ...] = (128, 3, 224, 224)
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    training: bool = True


NETWORKS = {
    **{
        name: Network(name)
        for name in (
            "resnet50",
            "resnet18",
            "efficientnet_b0",
            "mobilenet_v3_large",
            "densenet121",
            "cs3darknet_m",
        )
    },
    "deeplabv3_resnet50": Network("deeplabv3_resnet50", (8, 3, 512, 512)),
    "unet3d": Network("unet3d", (2, 1, 96, 96, 96)),
    "resnet50 fp16": Network("resnet50", dtype=torch.float16),
    "resnet50 contiguous": Network("resnet50", channels_last=False),
}
# Nothing was tuned on these.
UNTUNED_NETWORKS = ("resnext50_32x4d", "regnet_y_1_6gf", "mobilevit_s")
NETWORKS |= {name: Network(name) for name in UNTUNED_NETWORKS}
NETWORKS |= {
    f"{name} inference": Network(name, training=False) for name in ("resnet50", "efficientnet_b0")
}
NETWORKS["resnet50 inference, batch 1"] = Network("resnet50", (1, 3, 224, 224), training=False)


def make_model(name: str) -> nn.Module:
    import timm
    import torchvision

    if name == "unet3d":
        return UNet3d()
    if name in torchvision.models.list_models():
        options = {"weights_backbone": None} if name.startswith("deeplab") else {}
        return torchvision.models.get_model(name, **options)
    return timm.create_model(name)


def make_step(network: Network, form: str, device: str, shrink: int = 1) -> measure.Step:
    """Compile one form of a network, and return its step: forward, and in training backward."""
    from torch._functorch import config

    torch.manual_seed(0)
    shape = (max(network.shape[0] // shrink, 1 + network.training), *network.shape[1:])
    images = make_random_tensor(shape, torch.float32, network.channels_last, device)
    model = make_model(network.name).to(device).train(network.training)
    if network.channels_last:
        layout = get_channels_last_format(len(shape))
        model.to(memory_format=layout)  # type: ignore[call-overload]
    call, parameters = FORMS[form](model), list(model.parameters())

    @torch.set_grad_enabled(network.training)
    def run_step() -> None:
        with torch.autocast(device, network.dtype, enabled=images.is_cuda):
            output = call(images)
        if network.training:
            output = output["out"] if isinstance(output, dict) else output
            torch.autograd.grad(output.float().square().mean(), parameters, allow_unused=True)

    budget = MEMORY_BUDGET if form == "compile, budget" else 1.0
    with config.patch(activation_memory_budget=budget):
        run_step()
    return run_step


def measure_network(
    network: Network, forms: list[str], device: str, shrink: int, seconds: float
) -> dict[str, dict[str, float]]:
    """For each form its wall and kernel milliseconds, and its peak MiB."""
    steps = {form: make_step(network, form, device, shrink) for form in forms}
    results = {
        form: {"wall": microseconds / 1000, "memory": measure.get_peak_memory(steps[form], device)}
        for form, microseconds in measure.time_steps(steps, device, seconds).items()
    }
    for form in forms if device == "cuda" else ():
        results[form]["kernel"] = measure.time_kernels(steps[form], 3) / 1000
    return results


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fusion", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--networks", nargs="+", default=list(NETWORKS), help="or any of torchvision's or timm's")
    add("--forms", nargs="+", choices=list(FORMS), default=list(FORMS))
    add("--shrink", type=int, default=1, help="divide the batch sizes by this")
    add("--seconds", type=float, default=1.0, help="to spend timing each form")
    add("--json", type=Path, help="write every figure here")
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TRIOPS_BACKEND", "native")
    device = arguments.device
    machine = f"{measure.describe_device(device)}, torch {torch.__version__}"
    rows = {}
    for name in arguments.networks:
        print(name, file=sys.stderr)
        network = NETWORKS.get(name) or Network(name)
        options = (arguments.forms, device, arguments.shrink, arguments.seconds)
        # A process for each network, because the profiler slows every later launch.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            rows[name] = executor.submit(measure_network, network, *options).result()
        if arguments.json:
            report.write_json(arguments.json, {"machine": machine, "rows": [*rows.items()]})
    units = "wall ms / kernel ms" if device == "cuda" else "ms"
    print(f"{machine}. Cells are {units} / peak MiB.\n\n{report.format_network_table(rows)}")


if __name__ == "__main__":
    main(sys.argv[1:])

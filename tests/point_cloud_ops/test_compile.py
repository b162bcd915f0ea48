"""The point cloud operators under torch.compile and torch.export."""

import pytest
import torch
from torch import nn

from point_cloud_ops import ChamferDistance, Gridding, GriddingLoss, GriddingReverse
from tests.support import assert_close


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.gridding, self.reverse = Gridding(6), GriddingReverse(6)
        self.chamfer, self.loss = ChamferDistance(), GriddingLoss([8], [1.0])

    def forward(self, points):
        cloud = self.reverse(self.gridding(points).view(-1, 6, 6, 6) + 0.1)
        return self.chamfer(cloud, points) + self.loss(cloud * 0.93, points)


def make_points(device, batch_size, count):
    points = torch.rand(batch_size, count, 3, device=device, dtype=torch.float64)
    return (points - 0.5).requires_grad_()


def compare_with_eager(function, points):
    output, expected = function(points), Pipeline()(points)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(each, points)[0] for each in (output, expected)), 1e-9)


def test_compile_with_dynamic_sizes(kernels):
    torch.compiler.reset()
    compiled = torch.compile(Pipeline(), fullgraph=True, dynamic=True)
    compare_with_eager(compiled, make_points(kernels.device, 2, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        compare_with_eager(compiled, make_points(kernels.device, 4, 55))


def test_export_has_standard_operators_only(kernels):
    points = make_points(kernels.device, 2, 40)
    program = torch.export.export(
        Pipeline(), (points,), dynamic_shapes=[{1: torch.export.Dim.AUTO}]
    )
    assert "triops" not in str(program.graph)
    compare_with_eager(program.module(), make_points(kernels.device, 2, 23))


@pytest.mark.parametrize("name", ["chamfer", "gridding", "gridding_reverse"])
def test_opcheck(kernels, name):
    points = make_points(kernels.device, 2, 9)
    arguments = {
        "chamfer": (points, make_points(kernels.device, 2, 5).detach(), None, None, True),
        "gridding": (points, None, [-1, -1, -1], [3, 2, 3], True, False),
        "gridding_reverse": (points.detach().abs().view(2, 3, 3, 3).requires_grad_(), 0.5),
    }[name]
    operator = getattr(torch.ops.triops, f"{name}_differentiable").default
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_no_wait_for_the_gpu(cuda):
    points = make_points("cuda", 2, 5000)
    Pipeline()(points)
    torch.cuda.set_sync_debug_mode("error")
    try:
        Pipeline()(points).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert points.grad.isfinite().all()

"""Each example does what it says."""

import pytest
import torch

from examples import refine_points, save_memory


def test_refine_box_converges(cpu, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    from examples import refine_box

    assert refine_box.main(str(tmp_path / "box.png")) > 0.95
    assert image.imread(tmp_path / "box.png").std() > 0.1


def test_complete_shape_converges(cpu, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    from examples import complete_shape

    assert complete_shape.main(str(tmp_path / "shape.png"), step_count=80) < 0.5
    assert image.imread(tmp_path / "shape.png").std() > 0.02


def test_fused_training_follows_the_stock_loss_curve(cpu):
    pytest.importorskip("sklearn")
    from examples import fine_tune

    # In float32, training amplifies the differences in rounding to about 1% within six steps.
    torch.set_default_dtype(torch.float64)
    try:
        stock, fused, saving = fine_tune.main(step_count=6, side=16).values()
    finally:
        torch.set_default_dtype(torch.float32)
    assert fused == pytest.approx(stock, rel=1e-8) and saving == pytest.approx(stock, rel=1e-8)


def test_refine_points_converges(cpu):
    assert refine_points.main(steps=100) < 0.7


def test_in_place_layers_save_memory(cpu):
    stock, ours = save_memory.main(batch=1).values()
    assert ours < 0.7 * stock

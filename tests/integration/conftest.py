import pytest
import torch
from torch._inductor import config as inductor_config


@pytest.fixture
def reset_compiler():
    torch.compiler.reset()
    # The cache ignores storage offsets, so one test's graph could stand in for another's.
    with inductor_config.patch(fx_graph_cache=False):
        yield

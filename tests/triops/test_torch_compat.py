"""Each private torch interface still means what its wrapper says."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support import ROOT
from triops import _torch_compat


@pytest.mark.parametrize(
    ("predicate", "make_context"),
    [
        (_torch_compat.is_forward_ad_active, forward_ad.dual_level),
        (_torch_compat.is_dispatch_mode_active, lambda: FlopCounterMode(display=False)),
        (_torch_compat.is_any_autocast_enabled, lambda: torch.autocast("cpu")),
        (_torch_compat.has_saved_tensors_hooks, torch.autograd.graph.save_on_cpu),
    ],
)
def test_predicate_is_true_only_in_its_context(predicate, make_context):
    with make_context():
        assert predicate()
    assert not predicate()


def test_is_func_transform_active():
    result = torch.func.vmap(lambda x: x + _torch_compat.is_func_transform_active())(torch.zeros(1))
    assert result == 1 and not _torch_compat.is_func_transform_active()


def test_get_size_hint_adds_no_guard():
    hints = []

    def record_hint(module, inputs):
        x = next(node for node in module.graph.nodes if node.op == "call_function")
        hints.append(_torch_compat.get_size_hint(x.meta["example_value"].numel()))
        return module.forward

    negate = torch.compile(lambda x: -x, backend=record_hint, dynamic=True)
    for row_count in (3, 7):
        negate(torch.ones(row_count, 5))
    assert hints == [15] and _torch_compat.get_size_hint(4) == 4


def test_is_in_backward():
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: grad + _torch_compat.is_in_backward())
    x.backward()
    assert x.grad == 2 and not _torch_compat.is_in_backward()


def test_assume_constant_result():
    values = iter(range(9))
    get_value = _torch_compat.assume_constant_result(lambda: next(values))
    compiled = torch.compile(lambda x: x + get_value(), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == compiled(torch.zeros(()))


def test_call_uncompiled():
    def add_flag(x):
        return x + torch.compiler.is_compiling()

    compiled = torch.compile(lambda x: _torch_compat.call_uncompiled(add_flag, x), backend="eager")
    assert compiled(torch.zeros(())) == 0


def test_saved_tensors_hooks_are_assumed_where_torch_cannot_tell(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    assert _torch_compat.has_saved_tensors_hooks()


def test_has_forward_pre_hooks():
    module = torch.nn.Identity()
    assert not _torch_compat.has_forward_pre_hooks(module)
    module.register_forward_pre_hook(lambda *_: None)
    assert _torch_compat.has_forward_pre_hooks(module)


def test_version_alias_follows_edits_and_holds_no_memory():
    tensor = torch.zeros(3)
    alias = _torch_compat.make_version_alias(tensor)
    version = _torch_compat.get_version(alias)
    tensor.add_(1)
    assert _torch_compat.get_version(alias) == version + 1
    assert alias.untyped_storage().nbytes() == 0


def test_view_base_and_creation_context():
    base = torch.zeros(4, requires_grad=True).clone()
    assert _torch_compat.get_view_base(base) is None
    assert _torch_compat.get_view_base(base[:2]) is base
    assert _torch_compat.get_view_creation_context(base[:2]) == "DEFAULT"
    assert _torch_compat.get_view_creation_context(base.chunk(2)[0]) == "MULTI_OUTPUT_NODE"


def test_is_checkpoint_input():
    def check_tensors(x):
        return [_torch_compat.is_checkpoint_input(each) for each in (x, x[:1], x + 1)]

    x = torch.zeros(2, requires_grad=True)
    assert checkpoint(check_tensors, x, use_reentrant=False) == [True, True, False]
    assert not any(check_tensors(x))


def test_clone_recomputed_aliases():
    def overwrite_saved_output(x):
        saved = x.exp()
        _torch_compat.clone_recomputed_aliases(saved)
        return saved.add_(1) * torch.ones(())

    x = torch.zeros((), requires_grad=True)
    checkpoint(overwrite_saved_output, x, use_reentrant=False).backward()
    assert x.grad == 1


def test_importing_needs_neither_dynamo_nor_a_private_name():
    code = """if True:
        import sys, torch
        del torch._C._len_torch_dispatch_stack, torch._C._current_graph_task_id
        import cubic_feature_sampling, inplace_abn, prroi_pool
        assert "torch._dynamo" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_direct_apply_records_backward():
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

    x = torch.ones((), requires_grad=True)
    _torch_compat.get_direct_apply(Triple)(x).backward()
    assert x.grad == 3

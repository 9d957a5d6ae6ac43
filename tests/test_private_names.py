"""The private names in ``_torch.py``, ``_patches.py`` and ``_lightning.py``. A failure says which one has moved."""

import ast
import functools
import importlib
import sys

import pytest
import torch

from gradguard import _patches, _torch
from gradguard.hosts.lightning import _lightning
from tests.helpers import ROOT, Net, Scale, fit

TORCH = """
    _C.DisableTorchFunction _C._EnableTorchFunction _C._pop_torch_dispatch_stack
    _C._push_on_torch_dispatch_stack _C._len_torch_dispatch_stack
    _C._dynamo.eval_frame.set_code_exec_strategy _C._set_grad_enabled _C._FunctionBase
    _C._is_fwd_grad_enabled _C._len_torch_function_stack
    _C._current_autograd_node _C._are_functorch_transforms_active
    _C._autograd._unsafe_set_version_counter _C._autograd._get_sequence_nr _foreach_norm _standard_gamma_grad
    autograd.graph._engine_run_backward autograd.function._SingleLevelFunction
    nn.modules._functions.BackwardHookFunction utils._python_dispatch.TorchDispatchMode utils._pytree.tree_flatten
    utils.checkpoint._checkpoint_without_reentrant_generator
    Tensor._version Tensor._backward_hooks Tensor._post_accumulate_grad_hooks Tensor._values
    _C._stash_obj_in_tls _C._is_key_in_tls _C._get_obj_in_tls _safe_softmax _cudnn_rnn_flatten_weight
    _inductor.cudagraph_trees.get_manager _inductor.cudagraph_trees.CUDAGraphTreeManager._run
    _inductor.cudagraph_trees.GenerationTracker.generation
    distributed.fsdp.FSDPModule._get_fsdp_state distributed.utils._apply_to_tensors
    nn.modules._functions.SyncBatchNorm Tensor._base nn.Module._call_impl
"""


@pytest.mark.parametrize("path", TORCH.split())
def test_pytorch_still_has(path):
    importlib.import_module("torch.distributed.fsdp")
    importlib.import_module("torch._inductor.cudagraph_trees")
    assert functools.reduce(getattr, path.split("."), torch) is not None


def test_autograd_nodes_are_numbered_and_know_their_function():
    number = _torch.next_node_number()
    origin = _torch.lasting_origin(Scale.apply(torch.ones(1, requires_grad=True), 1.0))
    node = origin.next_functions[0][0]
    assert (_torch.node_number(node), _torch.function_of(node)) == (number, Scale)


def test_an_optimizer_lists_its_hooks_in_order():
    optimizer = torch.optim.SGD(Net().parameters())
    for hook in (print, repr):
        optimizer.register_step_pre_hook(hook)
    assert list(_torch.step_pre_hooks(optimizer).values()) == [print, repr]


def test_operators_describe_themselves():
    assert _torch.describe_operator(torch.ops.aten.add_.Tensor) == ("aten", "add_", [(0, "self")], False)
    assert _torch.describe_operator(torch.ops.aten.t.default) == ("aten", "t", [], True)


def test_a_function_bound_before_the_patch_is_intercepted():
    scope = {"bound": Scale.apply}
    with _patches.intercepting_functions(lambda cls, apply, args, kwargs: cls, [(scope, "bound")]):
        assert scope["bound"](torch.ones(1), 1.0) is Scale.apply(torch.ones(1), 1.0) is Scale
    assert scope["bound"](torch.ones(1), 1.0) == Scale.apply(torch.ones(1), 1.0) == 1


def test_a_checkpoints_recomputation_can_be_wrapped():
    calls = []
    with _patches.intercepting_recomputation(lambda block: lambda x: calls.append("again") or block(x)):
        x = torch.ones(1, requires_grad=True)
        torch.utils.checkpoint.checkpoint(lambda x: calls.append("block") or x.sin(), x, use_reentrant=False).backward()
    assert calls == ["block", "again", "block"]


def test_a_compiled_region_shows_on_the_stack_when_it_runs_eagerly():
    def inside():
        frame, found = _torch.caller(), False
        while frame := frame.f_back:
            found |= _torch.is_compile_wrapper(frame)
        return found

    with torch.compiler.set_stance("force_eager"):
        assert (inside(), torch.compile(inside, backend="eager")()) == (False, True)


def test_inductor_runs_a_graphs_kernels_directly_and_is_left_as_it_was(monkeypatch):
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    manager = trees.CUDAGraphTreeManager.__new__(trees.CUDAGraphTreeManager)  # a whole one needs a GPU
    function = trees.WrappedFunction(sum, [], trees.FunctionID(0), (), (), ())
    manager.graph, manager.ids_to_funcs, manager.id_to_compile_id = object(), {0: function}, {0: None}
    manager.id_to_mode, manager.running_forwards_with_pending_backwards = {0: trees.CompilationMode.FORWARD}, False
    monkeypatch.setattr(trees, "get_manager", lambda *args: manager)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    before = dict(vars(manager)), manager.get_curr_generation()
    with _patches.outside_cuda_graphs():
        trees.GenerationTracker.generation += 1
        assert manager.run([1, 2], 0) == 3
    assert (vars(manager), manager.get_curr_generation()) == before


def test_lightning_still_has_what_we_read():
    trainer = fit(module := Net())
    assert (_lightning.batch_number(trainer), _lightning.logger_step(trainer)) == (2, 3)
    assert callable(_lightning.optimization_loop(trainer).run)
    assert _lightning.optimizer_wrappers(trainer)[0].optimizer is trainer.optimizers[0]
    assert module._param_requires_grad_state == {}


def test_private_names_stay_in_their_modules():
    ours = {"_workings", "_with_note", "_focus_on", "_end", "_torch", "_private", "_lightning", "_fields", "_getframe"}
    ours |= {"_exit"}
    for path in set((ROOT / "gradguard").rglob("*.py")) - {
        ROOT / "gradguard/_torch.py",
        ROOT / "gradguard/_patches.py",
        ROOT / "gradguard/parallel/_private.py",
        ROOT / "gradguard/hosts/lightning/_lightning.py",
    }:
        for node in ast.walk(ast.parse(path.read_text())):
            private = (
                isinstance(node, ast.Attribute)
                and node.attr.startswith("_")
                and not node.attr.startswith(("__", "_gradguard"))
            )
            assert not private or node.attr in ours or ast.unparse(node.value) in ("self", "super()", "twin"), (
                f"{path}:{node.lineno} uses {node.attr}"
            )


def test_marking_a_thread_takes_no_reference_from_true_or_false():
    """Python would abort some thousand replays into a run."""
    before = sys.getrefcount(True), sys.getrefcount(False)
    for _ in range(100):
        with _patches.marking_thread("test") as is_marked:
            assert is_marked()
    assert sys.getrefcount(True) > before[0] - 50 and sys.getrefcount(False) > before[1] - 50

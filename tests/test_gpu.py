"""The zoo's kinds on CUDA. These skip without a device."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradguard import GradGuard
from tests.helpers import Apply, Fault, Net, Run, assert_names, assert_passes, batches, fit, sound_and_caught
from tests.test_zoo import Lit, assert_located
from tests.zoo.faults import CASES
from tests.zoo.healthy import HEALTHY

pytestmark = pytest.mark.gpu
ON_THE_HOST = {"opaque_kernel", "host_randomness", "float32_inside"}
"""They make CPU tensors in their forward."""


def guarded(module, data=None, every=1, **options):
    """Without an unguarded twin, since atomics make two runs differ."""
    guard = GradGuard(every_n_steps=every, on_failure="warn", evidence=False)
    trainer = fit(module, guard, data=data, accelerator="cuda", **options)
    return Run(guard.reports, module, trainer)


def zoo_run(build, case):
    generator = torch.Generator().manual_seed(0)
    return guarded(Lit(build()), [case.batch(generator) for _ in range(41)], every=20)


@pytest.mark.parametrize("case", [case for case in HEALTHY if case.name not in ON_THE_HOST], ids=lambda case: case.name)
def test_correct_models_pass(case):
    assert_passes(zoo_run(case.build, case), at_least=3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_faults_are_located_and_their_twins_pass(case):
    assert_passes(zoo_run(partial(case.build, False), case))
    assert_located(zoo_run(partial(case.build, True), case), case)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true"])
def test_the_run_is_unchanged(precision):
    def build(factor):
        return Net(nn.Sequential(Fault(factor), nn.Dropout(0.2)))

    sound_and_caught(build, module="middle.0", accelerator="cuda", precision=precision, data=lambda: batches(12))


def sound_and_named(layer, factor=1.01, **options):
    assert_passes(guarded(Net(nn.Sequential(Fault(), Apply(layer))), batches(3, 256), **options))
    assert_names(guarded(Net(nn.Sequential(Fault(factor), Apply(layer))), batches(3, 256), **options), "middle.0")


def test_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        sound_and_named(lambda x: x @ x[:32].T)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_nondeterministic_atomics():
    sound_and_named(lambda x: x + torch.zeros_like(x).index_add_(0, torch.arange(len(x), device=x.device) % 3, x) / 100)


@pytest.mark.parametrize(("dropout", "factor"), [(0.0, 1.01), (0.1, 1.3)])
def test_flash_attention(dropout, factor):
    def attend(x):
        heads = x.view(1, 1, len(x), 32)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout, is_causal=True).view_as(x)

    sound_and_named(attend, factor, precision="bf16-mixed")


def test_a_triton_kernel():
    pytest.importorskip("triton")
    from tests.triton_square import Square

    assert_passes(guarded(Net(Apply(lambda x: Square.apply(x, 2.0)))))
    assert_names(guarded(Net(Apply(lambda x: Square.apply(x, 2.02)))))

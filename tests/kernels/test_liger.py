"""A Llama on Liger's kernels."""

import pytest
import pytorch_lightning as pl
import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from gradguard import GradGuard
from tests.helpers import Fault, assert_names, assert_passes, fit, harmless
from tests.kernels.cpu_triton import launches

apply_liger_kernel_to_llama()
at_each_precision = pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])


class Llama(pl.LightningModule):
    def __init__(self, layers=1, factor=None):
        super().__init__()
        sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
        self.net = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)).train()
        self.net.gradient_checkpointing_enable()
        if factor:
            self.net.model.layers[0].mlp = nn.Sequential(self.net.model.layers[0].mlp, Fault(factor))

    def training_step(self, tokens, batch_idx):
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def tokens(count):
    return list(torch.randint(32, (count, 1, 4), generator=torch.Generator().manual_seed(0)))


@at_each_precision
def test_it_passes_unchanged(precision):
    run = harmless(Llama, data=lambda: tokens(2), precision=precision)
    assert_passes(run, at_least=2)
    assert not any(report.unresolved for report in run.reports)


@at_each_precision
def test_a_fault_between_two_kernels_is_the_only_culprit(precision):
    run = harmless(lambda: Llama(factor=1.05), data=lambda: tokens(1), precision=precision)
    assert_names(run, "net.model.layers.0.mlp.1", None)


@at_each_precision
def test_a_check_launches_no_more_kernels_than_twelve_steps(precision):
    start = launches()
    fit(Llama(layers=4), data=tokens(1), precision=precision)
    step, guard = launches() - start, GradGuard()
    fit(Llama(layers=4), guard, data=tokens(1), precision=precision)
    steps = (launches() - start) / step - 2
    print(f"{precision}: {steps:.1f} steps")
    assert guard.reports[0] and steps <= 12

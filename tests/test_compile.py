import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from tests.helpers import FIRST, Apply, Fault, Net, Scale, assert_passes, harmless, sound_and_caught


class Block(nn.Module):
    def __init__(self, factor, *, only_compiled=False, dropout=0.0):
        super().__init__()
        self.fault = Fault(1.0 if only_compiled else factor)
        self.factor, self.linear, self.dropout = (
            factor if only_compiled else 1.0,
            nn.Linear(32, 32),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        x = Scale.apply(self.fault(x), self.factor if torch.compiler.is_compiling() else 1.0)
        return self.dropout(self.linear(x).relu())


def compiled(block, backend="inductor"):
    torch.compiler.reset()
    block.compile(backend=backend)
    return Net(block)


def test_a_check_neither_recompiles_nor_leaves_the_code_eager():
    counter, runs = CompileCounterWithBackend("aot_eager"), []

    class Counting(Net):
        def on_before_backward(self, loss):
            pending, names = [loss.grad_fn], []
            while pending:
                names.append((node := pending.pop()).name())
                pending += [earlier for earlier, _ in node.next_functions if earlier]
            runs.append("CompiledFunctionBackward" in names)

    assert_passes(harmless(lambda: Counting(compiled(Block(1.0, dropout=0.2), counter).middle)), at_least=3)
    assert counter.frame_count == 2  # once unguarded, once guarded
    assert runs == [True] * 6


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.slow
def test_inductor_with_and_without_its_own_dropout_masks(dropout):
    sound = sound_and_caught(lambda factor: compiled(Block(factor, dropout=dropout)), module="middle.fault")
    assert sound.reports[0].smallest_fault <= 0.01
    run = harmless(lambda: compiled(Block(1.01, only_compiled=True, dropout=dropout)))
    for report in run.reports:
        assert (report.verdict, report.culprit.module) == ("fail", "middle"), str(report)
        # With its own masks, compiled code is measured in float32, where 1% of a bias is near the limit.
        assert {*report.broken, *(FIRST.intersection(report.unresolved) if dropout else ())} == FIRST, str(report)
        assert "The eager backward is right, and the compiled one is wrong" in str(report)


@pytest.mark.slow
def test_compiled_dropout_under_bf16():
    sound_and_caught(
        lambda factor: compiled(Block(factor, only_compiled=True, dropout=0.3)),
        1.3,
        broken=None,
        precision="bf16-mixed",
    )


@pytest.mark.slow
def test_compiled_dropout_in_bf16_with_the_eager_masks_leaves_no_bias_unresolved():
    def build(factor):
        fused = Apply(lambda x: x.sin() * x.sigmoid() + x / 3)  # so that the compiled loss rounds otherwise
        return compiled(nn.Sequential(fused, Block(factor, only_compiled=True, dropout=0.3), nn.LayerNorm(32)))

    with torch._inductor.config.patch(fallback_random=True):
        sound = sound_and_caught(build, 1.3, broken=None, precision="bf16-mixed")
    assert all(not report.unresolved and report.smallest_fault < 0.1 for report in sound.reports)


def test_a_whole_compiled_lightning_module():
    class Whole(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    def build(factor):
        torch.compiler.reset()
        return torch.compile(Whole(factor), backend="aot_eager")

    sound_and_caught(build)

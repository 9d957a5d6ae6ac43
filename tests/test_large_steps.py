"""A step that is too large for a wide copy of its activations, its weights or its gradients."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradguard import is_checking
from gradguard.measure import bench
from gradguard.tape import schedule
from gradguard.tape.evaluate import Evaluation
from tests.helpers import Apply, Fault, Net, assert_names, assert_passes, batches, harmless

BF16 = {"precision": "bf16-mixed"}


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(schedule, "NEGLIGIBLE", 0)
    monkeypatch.setattr(bench, "SMALL", 0)


@pytest.fixture
def most_alive(monkeypatch):
    """The most wide values of each size that any pass has held at one time."""
    most, call = {}, Evaluation._call

    def counting(self, *args):
        call(self, *args)
        sizes = [t.numel() for t in self._values.slots.values() if torch.is_tensor(t) and t.element_size() > 2]
        most.update({size: max(most.get(size, 0), sizes.count(size)) for size in sizes})

    monkeypatch.setattr(Evaluation, "_call", counting)
    return most


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return self.down(F.dropout(self.up(x).relu_(), 0.1))


class Tangle(nn.Module):
    """No stack: a branch is used twice, one is skipped over, and their sums cross."""

    def __init__(self, call):
        super().__init__()
        self.call, self.branches = call, nn.ModuleDict({name: Branch() for name in "abcdef"})

    def forward(self, x):
        seen = [x]
        for name in "abcadef":
            seen.append(seen[len(seen) // 2] + self.call(self.branches[name], seen[-1]))
        return seen[-1]


CALLS = {
    "plain": lambda branch, x: branch(x),
    "checkpoint": lambda branch, x: checkpoint(branch, x, use_reentrant=False),
    "reentrant": lambda branch, x: checkpoint(branch, x, use_reentrant=True),
    "nested": lambda branch, x: checkpoint(
        lambda y: checkpoint(branch, y.sin(), use_reentrant=False), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("call", CALLS)
def test_a_tangle_of_branches_under_any_checkpoint(call, precision):
    if (call, precision) == ("nested", "bf16-true") and torch.__version__ < "2.13":
        pytest.skip("older releases of PyTorch fail on this without a guard")
    assert_passes(harmless(lambda: Net(Tangle(CALLS[call])), data=lambda: batches(2), precision=precision), at_least=2)


def test_few_wide_activations_and_weights_exist_at_a_time(most_alive):
    class Residual(Branch):
        def forward(self, x):
            return x + super().forward(x)

    run = harmless(
        lambda: Net(nn.Sequential(*(Residual() for _ in range(24)))), data=lambda: batches(1), precision="bf16-true"
    )
    assert_passes(run)
    assert 0 < most_alive[16 * 128] <= 16  # the real step saves 72
    assert 0 < most_alive[32 * 128] <= 2


def test_the_users_own_nodes_are_inspected_first_and_hide_no_other(monkeypatch):
    def overwritten(x):
        out = x.tanh()
        out.data.mul_(1.1)
        return out

    def train(*layers):
        kept.clear()
        return harmless(lambda: Net(nn.Sequential(*(Branch() for _ in range(4)), *layers)), data=lambda: batches(1))

    kept, call = [], Evaluation._call
    monkeypatch.setattr(schedule, "NEGLIGIBLE", 1 << 30)
    monkeypatch.setattr(
        Evaluation, "_call", lambda self, *args: (call(self, *args), kept.append(len(self._differences.slots)))
    )
    assert_names(train(Fault(1.02)), "middle.4", None)
    assert max(kept) <= 4
    assert_names(train(Fault(1.0), Apply(overwritten)), "middle.5", None)
    assert max(kept) > 12


def test_a_module_that_is_handed_a_cache():
    class Cache:
        def __init__(self):
            self.rows = []

    class Reader(Branch):
        def forward(self, x, cache):
            cache.rows.append(super().forward(x))
            return torch.stack(cache.rows).square().mean(0)

    class Stack(nn.ModuleList):
        def forward(self, x):
            cache = Cache()
            for reader in self:
                x = x + reader(x, cache)
            return x

    assert_passes(harmless(lambda: Net(Stack(Reader() for _ in range(5))), **BF16), at_least=3)


def test_a_block_that_does_not_repeat_itself_accuses_nobody():
    class Drifting(Branch):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x * self.calls).tanh()

    assert_passes(harmless(lambda: Net(nn.Sequential(*(Drifting() for _ in range(5)))), **BF16), at_least=3)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_one_confirmed_tensor_is_a_verdict(precision, checks):
    run = harmless(
        lambda: Net(nn.Sequential(Branch(), Fault(1.02), Branch())), data=lambda: batches(2, 64), precision=precision
    )
    assert_names(run, "middle.1", None)
    assert all("More may be" in str(report) for report in run.reports)
    assert all(passes.count(None) <= 2 and len(passes) <= 10 for passes in checks)


def test_a_fault_in_one_example_is_found():
    def spoil_the_last_row(x):
        if x.requires_grad and len(x) == 64:
            x.register_hook(lambda grad: torch.cat([grad[:-1], 2 * grad[-1:]]))
        return x

    run = harmless(lambda: Net(Apply(spoil_the_last_row)), data=lambda: batches(1, 64), **BF16)
    assert_names(run, broken=None)


def test_one_long_sequence_that_does_not_fit_is_cut_short():
    class Tight(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)

        def training_step(self, batch, batch_idx):
            logits = self.head(self.embed(batch["ids"]))
            if logits.shape[1] > 64 and is_checking():
                raise torch.OutOfMemoryError("no room for the logits")
            return F.cross_entropy(logits[0], batch["labels"][0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    ids = torch.randint(16, (1, 128))
    run = harmless(Tight, data=lambda: [{"ids": ids, "labels": ids.roll(1)}])
    assert_passes(run)
    assert "cut to 64 of 128 positions" in str(run.reports[0])

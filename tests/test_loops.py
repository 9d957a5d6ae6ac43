import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradguard import BrokenGradientError, GradGuard
from tests.helpers import (
    FIRST,
    Fault,
    Net,
    assert_names,
    assert_passes,
    batches,
    fit,
    harmless,
    loader,
    sound_and_caught,
    trainer_with,
)


@pytest.mark.parametrize(
    "trainer",
    [
        lambda: {"accumulate_grad_batches": 3},
        lambda: {"gradient_clip_val": 0.01},
        lambda: {"gradient_clip_val": 0.001, "gradient_clip_algorithm": "value"},
        lambda: {"callbacks": [StochasticWeightAveraging(1e-2, swa_epoch_start=1)], "max_epochs": 2},
        lambda: {"callbacks": [EMAWeightAveraging()]},
    ],
    ids=["accumulation", "clipping by norm", "clipping by value", "SWA", "EMA"],
)
def test_trainer_options(trainer):
    sound_and_caught(Net, trainer=trainer, data=lambda: batches(4))


def test_a_step_that_returns_a_dict_or_none():
    class Skipping(Net):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "note": "text"} if batch_idx % 2 else None

    sound = sound_and_caught(Skipping, guard={"every_n_steps": 2}, data=lambda: batches(4))
    assert [report.step for report in sound.reports] == [1, 3]  # a due check waits for a batch with a loss


def test_a_step_without_batch_idx_and_hooks_that_change_the_batch():
    class Mixing(Net):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].add_(torch.randn_like(batch[0]))

        def training_step(self, batch):
            return self.loss(batch)

    sound_and_caught(Mixing)


def test_a_combined_loader():
    class Both(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch["a"]) + self.loss(batch["b"])

    sound_and_caught(
        Both, data=lambda: CombinedLoader({"a": loader(batches()), "b": loader(batches(2, seed=1))}, "max_size_cycle")
    )


def test_an_iterable_data_set_that_draws_random_numbers():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.randn(8), i % 4) for i in range(48))

    sound_and_caught(Net, data=lambda: torch.utils.data.DataLoader(Stream(), 16))


def test_sparse_gradients():
    class Sparse(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.first = nn.Embedding(50, 32, sparse=True)

        def forward(self, x):
            return super().forward((x[:, 0].abs() * 5).long())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    sound_and_caught(Sparse, broken={"first.weight"}, accumulate_grad_batches=2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_activation_checkpointing(reentrant, accumulate):
    class Twice(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.fault, self.block = Fault(factor), nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.2), nn.ReLU())

        def forward(self, x):
            x = checkpoint(self.fault, x, use_reentrant=reentrant)
            return checkpoint(self.block, checkpoint(self.block, x, use_reentrant=reentrant), use_reentrant=reentrant)

    sound_and_caught(lambda factor: Net(Twice(factor)), module="middle.fault", accumulate_grad_batches=accumulate)


class Thawing(Net):
    def on_train_batch_start(self, batch, batch_idx):
        self.first.requires_grad_(batch_idx >= 20)


def test_parameters_that_are_unfrozen_in_mid_run_are_checked_soon():
    run = harmless(lambda: Thawing(1.01), {"every_n_steps": None}, lambda: batches(30))
    assert run.verdicts == ["pass"] * 3 + ["fail"]
    assert (set(run.reports[-1].broken), run.reports[-1].culprit.module) == (FIRST, "middle")


def test_lazy_modules_are_checked_once_they_exist():
    run = harmless(lambda: Net(nn.LazyLinear(32)))
    assert_passes(run, at_least=2)


def test_lbfgs():
    class Quasi(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    assert len(sound_and_caught(Quasi).reports) == 3


def test_an_optimizer_that_steps_inside_backward():
    class Eager(Net):
        def configure_optimizers(self):
            def step(parameter):
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None

            for parameter in self.parameters():
                parameter.register_post_accumulate_grad_hook(step)

    sound_and_caught(Eager)
    with pytest.raises(BrokenGradientError, match="already been updated"):
        fit(Eager(1.01), GradGuard())
    with pytest.raises(BrokenGradientError, match="NaN"):
        fit(Eager(float("nan")), GradGuard())


def test_an_optimizer_wrapper_that_skips_the_base_constructor():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.state, self.defaults = (
                inner,
                inner.param_groups,
                inner.state,
                inner.defaults,
            )

        def step(self, closure=None):
            return self.inner.step(closure)

        def zero_grad(self):
            self.inner.zero_grad()

    class Wrapped(Net):
        def configure_optimizers(self):
            return Wrapper(super().configure_optimizers())

    sound_and_caught(Wrapped)


def test_the_tuner():
    class Tunable(Net):
        lr, batch_size = 1e-2, 4

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(list(zip(*batches(1, 64)[0], strict=True)), self.batch_size)

    def tuned(factor, *guards):
        torch.manual_seed(0)
        module, trainer = Tunable(factor), trainer_with(*guards)
        Tuner(trainer).scale_batch_size(module, max_trials=2)
        Tuner(trainer).lr_find(module, num_training=20)
        trainer.fit(module)
        return [p.tolist() for p in module.parameters()]

    for factor, verdict in ((1.0, "pass"), (1.01, "fail")):
        guard = GradGuard(on_failure="warn")
        assert tuned(factor, guard) == tuned(factor)
        assert {report.verdict for report in guard.reports} == {verdict}


class Gan(Net):
    def __init__(self, in_generator=1.0, in_critic=1.0, *, toggle=True, penalty=False):
        super().__init__(in_generator)
        self.automatic_optimization, self.toggle, self.penalty = False, toggle, penalty
        self.critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 16)), nn.LeakyReLU(), nn.Linear(16, 1))
        self.score = Fault(in_critic)

    def update(self, optimizer, loss):
        if self.toggle:
            self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        self.clip_gradients(optimizer, 1.0, "norm")
        optimizer.step()
        if self.toggle:
            self.untoggle_optimizer(optimizer)

    def training_step(self, batch, batch_idx):
        real, fake = batch[0][:, :4], self(torch.randn(16, 8))

        def critic_loss():
            loss = F.softplus(self.score(self.critic(fake.detach()))).mean() + F.softplus(-self.critic(real)).mean()
            if self.penalty:
                mixed = torch.lerp(real, fake.detach().float(), torch.rand(16, 1)).requires_grad_()
                (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
                loss = loss + (slope.norm(dim=1) - 1).square().mean()
            return loss

        for_generator, for_critic = self.optimizers()
        self.update(for_critic, critic_loss)
        self.update(for_generator, lambda: F.softplus(-self.critic(fake)).mean())
        self.lr_schedulers().step()

    def configure_optimizers(self):
        generator = torch.optim.Adam([*self.first.parameters(), *self.last.parameters()], 1e-2)
        return [generator, torch.optim.Adam(self.critic.parameters(), 1e-2)], [
            torch.optim.lr_scheduler.StepLR(generator, 1, 0.9)
        ]


@pytest.mark.parametrize("options", [{"toggle": True}, {"toggle": False}, {"penalty": True}], ids=str)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_a_gan(options, precision):
    run = harmless(lambda: Gan(**options), precision=precision)
    assert_passes(run, at_least=6)
    assert not any(report.cuts for report in run.reports)
    assert all(name.startswith("critic") for name in run.reports[0].checked)
    assert set(run.reports[1].checked) >= FIRST

    run = harmless(lambda: Gan(in_generator=1.01, **options), precision=precision)
    assert run.verdicts == ["pass", "fail"] * 3
    run.reports[:] = run.reports[1::2]
    assert_names(run)
    run = harmless(lambda: Gan(in_critic=1.1, **options), precision=precision)
    assert [getattr(report.culprit, "module", None) for report in run.reports] == ["score", None] * 3


def test_stop_under_manual_optimization_skips_that_update():
    module = Gan(in_generator=2.0)
    before = module.first.weight.clone()
    fit(module, GradGuard(on_failure="stop"))
    assert torch.equal(module.first.weight, before)
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_under_manual_optimization_a_parameter_that_no_loss_trains_fails():
    class Starving(Gan):
        def forward(self, x):
            return self.last(self.first(x).detach())

    failures = [report for report in harmless(Starving).reports if report.verdict == "fail"]
    assert failures
    assert all(set(report.broken) >= FIRST for report in failures)
    assert not any("last.weight" in report.broken for report in failures)

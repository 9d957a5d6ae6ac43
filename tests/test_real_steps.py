"""Steps that are not pure functions, as real projects write them."""

import array
import itertools
import os
import queue
import random
import signal
import tracemalloc
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradguard
from gradguard import GradGuard
from tests.helpers import (
    FIRST,
    Apply,
    Fault,
    Net,
    Scale,
    assert_passes,
    batches,
    bits,
    first_report,
    fit,
    harmless,
    line_of,
    sound_and_caught,
)


def normalise_by_copy(weight):
    with torch.no_grad():
        weight.copy_(F.normalize(weight.data.clone(), dim=1))


def normalise_by_rebinding(weight):
    weight.data = F.normalize(weight.data, dim=1)


@pytest.mark.parametrize(
    "rewrite",
    [normalise_by_copy, normalise_by_rebinding, lambda w: w.data.clamp_(-0.1, 0.1), lambda w: w.data[0].mul_(0.9)],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_a_step_that_rewrites_a_weight(rewrite, precision):
    class Rewriting(Net):
        def loss(self, batch):
            rewrite(self.last.weight)
            return super().loss(batch)

    report = sound_and_caught(Rewriting, precision=precision).reports[0]
    assert ("last.weight" in report.checked, report.cuts) == (True, ())


def test_a_step_that_freezes_a_weight_for_the_first_epoch():
    class Freezing(Net):
        def loss(self, batch):
            self.last.requires_grad_(self.current_epoch > 0)
            return super().loss(batch)

    reports = sound_and_caught(Freezing, max_epochs=2).reports
    assert [len(report.checked) for report in reports] == [2, 2, 2, 4, 4, 4]


def test_a_signal_handler_runs_once_the_state_is_restored():
    class Requeued(Net):
        def loss(self, batch):
            if gradguard.is_checking():
                os.kill(os.getpid(), signal.SIGUSR1)
            return super().loss(batch)

        def on_train_start(self):
            signal.signal(signal.SIGUSR1, lambda *args: self.trainer.save_checkpoint("requeue.ckpt"))

    module, previous = Requeued(), signal.getsignal(signal.SIGUSR1)
    before = [bits(t) for t in module.state_dict().values()]
    try:
        assert first_report(module).verdict == "pass"
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [bits(t) for t in torch.load("requeue.ckpt")["state_dict"].values()] == before


class Environment:
    __slots__ = ("position", "random")

    def __init__(self):
        self.position, self.random = np.zeros(8, dtype=np.float32), np.random.default_rng(0)

    def step(self, action):
        self.position += self.random.normal(size=8).astype(np.float32) + action / 10
        return torch.tensor(self.position)


class Average:
    def __init__(self):
        self.values = None

    def update(self, weight):
        self.values = weight.detach().clone() if self.values is None else self.values
        with torch.no_grad():
            self.values.lerp_(weight, 0.1)


class Agent(Net):
    def __init__(self, factor, rows=64):
        super().__init__(factor)
        self.environment, self.average, self.recent = Environment(), Average(), deque(maxlen=2)
        self.states, self.values, self.cursor = torch.zeros(rows, 8), np.zeros((rows, 4)), 0

    def loss(self, batch):
        self.average.update(self.first.weight)
        with torch.no_grad():
            scores = self(batch[0][:1])
        state = self.environment.step(int(scores.argmax()))
        self.recent.append(state)
        self.states[torch.tensor([self.cursor])], self.values[self.cursor] = state, scores[0].float().numpy()
        self.cursor += 1
        x = torch.stack([*self.recent, self.states[random.randrange(self.cursor)]])
        return super().loss((x, batch[1][: len(x)]))

    def trace(self):
        helpers = [self.states[:9], self.average.values, *self.recent]
        return [bits(t) for t in helpers], self.values[:9].tobytes(), self.environment.position.tobytes(), self.cursor


@pytest.mark.parametrize("rows", [64, 500_000])
def test_plain_helper_objects(rows):
    assert len(sound_and_caught(lambda factor: Agent(factor, rows)).reports) == 3


def test_a_large_buffer_that_the_step_barely_touches_is_not_copied():
    module = Agent(1.0, rows=2_000_000)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        assert first_report(module).verdict == "pass"
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(event.cpu_memory_usage for event in profile.events()) < module.states.nbytes / 10
    assert peak < module.values.nbytes / 2


def test_a_large_queue_that_is_read_and_then_overwritten():
    class Contrast(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.register_buffer("queue", torch.randn(300_000, 4))

        def loss(self, batch):
            out = self(batch[0])
            loss = (out @ self.queue[:16].clone().T).logsumexp(1).mean()
            self.queue[:16] = out.detach()
            return loss

    assert [report.step for report in sound_and_caught(Contrast).reports] == [1, 2]


@pytest.mark.slow
def test_a_momentum_teacher():
    class Taught(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.teacher = nn.Linear(8, 32).requires_grad_(False)

        def loss(self, batch):
            self.teacher.weight.data = 0.9 * self.teacher.weight.data + 0.1 * self.first.weight.data
            self.teacher.bias.mul_(0.9).add_(self.first.bias.detach(), alpha=0.1)
            return F.mse_loss(self(batch[0]), self.teacher(batch[0])[:, :4])

    sound_and_caught(Taught)


class SecondStream(Net):
    def __init__(self, factor, stream):
        super().__init__(factor)
        self.stream, self.taken = stream, []

    def loss(self, batch):
        extra = next(self.stream)
        self.taken.append(extra.sum().item())
        return super().loss((batch[0] + extra + torch.randn(8), batch[1]))

    def trace(self):
        return self.taken, next(self.stream).tolist()


@pytest.mark.parametrize(
    "stream",
    [
        lambda: (torch.randn(8) for _ in itertools.count()),
        lambda: iter(torch.utils.data.DataLoader(torch.randn(99, 8), shuffle=True)),
        lambda: itertools.cycle(torch.randn(5, 8)),
    ],
)
def test_a_second_iterator_loses_no_item(stream):
    assert len(sound_and_caught(lambda factor: SecondStream(factor, stream())).reports) == 3


def test_a_queue_is_named_and_loses_no_item():
    class Fed(Net):
        def __init__(self):
            super().__init__()
            self.inbox = queue.Queue()
            for number in range(1, 9):
                self.inbox.put(number)

        def loss(self, batch):
            return super().loss(batch) * self.inbox.get()

        def trace(self):
            return self.inbox.qsize()

    run = harmless(Fed)
    assert run.verdicts == ["inconclusive"] * 3
    assert all(words in run.reports[0].reason for words in ("self.inbox", "is_checking()", "loss_fn"))
    assert_passes(harmless(Fed, {"loss_fn": Net.loss}), at_least=3)


def test_the_supplied_loss_catches_faults():
    sound_and_caught(Net, guard={"loss_fn": lambda module, batch: module(batch[0]).square().mean()})


def test_is_checking_lets_a_step_skip_its_side_effects():
    class Writing(Net):
        def loss(self, batch):
            if not gradguard.is_checking():
                with open("steps.txt", "a") as file:
                    file.write("x")
            return super().loss(batch)

    fit(Writing(), GradGuard(every_n_steps=1))
    assert os.path.getsize("steps.txt") == 3


def test_hooks_that_rewrite_grad_are_no_alarm():
    class Editing(Net):
        def on_after_backward(self):
            self.last.weight.grad = None
            self.first.weight.grad.clamp_(-1e-3, 1e-3)

    sound_and_caught(Editing, guard={"allow": ["problem:altered"]})


def test_a_zero_initialised_layer_and_a_late_term_are_checked_soon_after_they_start():
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.critic = nn.Sequential(nn.Linear(4, 4), Fault(1.01))
            nn.init.zeros_(self.last.weight)

        def loss(self, batch):
            return super().loss(batch) + (self.global_step >= 30) * self.critic(batch[0][:, :4]).square().mean()

    reports = harmless(Late, {"every_n_steps": None}, lambda: batches(40)).reports
    assert set(reports[0].unexercised) == FIRST | {"critic.0.weight", "critic.0.bias"}
    assert set(reports[1].checked) >= FIRST
    assert [(report.step, report.verdict) for report in reports[2:]] == [(15, "pass"), (33, "fail")]


def test_a_rotating_few_of_many_backward_calls_are_checked_at_their_own_weights():
    class Fibres(Net):
        def __init__(self, faulty=None):
            super().__init__()
            self.automatic_optimization, self.faulty = False, faulty

        def training_step(self, batch, batch_idx):
            for fibre in range(12):
                self.optimizers().zero_grad()
                self.manual_backward(Scale.apply(self.loss((batch[0] + fibre, batch[1])), 1 + (fibre == self.faulty)))
                self.optimizers().step()

    assert harmless(Fibres).verdicts == ["pass"] * 12
    assert harmless(lambda: Fibres(faulty=9)).verdicts == ["pass"] * 9 + ["fail"] + ["pass"] * 2


class Probed(Net):
    def __init__(self, factor=1.0):
        super().__init__(factor)
        self.probe = nn.Linear(4, 4)

    def loss(self, batch):
        out = self(batch[0])
        probe = F.cross_entropy(self.probe(out.detach()), batch[1])
        return out.square().mean() + probe + (out * out.data).mean()


def test_a_confirmed_cut_costs_later_checks_little(checks):
    fit(Probed(), GradGuard(every_n_steps=1))
    first, second, third = map(len, checks)
    assert first > second == third <= 3
    sound_and_caught(Probed)


def test_allow_names_one_call_site():
    report = first_report(Probed(), allow=[os.path.basename(line_of(Probed, "detach"))])
    assert [cut.operation for cut in report.cuts] == [".data"]


class Quantised(nn.Module):
    """Four-bit weights, two to a byte, with an adapter."""

    def __init__(self, factor):
        super().__init__()
        self.packed = nn.Parameter(torch.randint(256, (32, 16), dtype=torch.uint8), requires_grad=False)
        self.frozen = nn.Linear(32, 32, bias=False).requires_grad_(False)
        self.fault, self.adapter = Fault(factor), nn.Linear(32, 32, bias=False)
        self.addresses = self.packed.data_ptr(), self.frozen.weight.data_ptr()

    def forward(self, x):
        assert self.addresses == (self.packed.data_ptr(), self.frozen.weight.data_ptr()), "the base was copied"
        weight = (torch.cat([self.packed >> 4, self.packed & 15], 1).to(x.dtype) - 8) / 40
        return self.frozen(F.linear(self.fault(x), weight)) + self.adapter(x)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_adapters_on_a_frozen_and_quantised_base(precision):
    sound_and_caught(lambda factor: Net(Quantised(factor)), 1.1, "middle.fault", precision=precision)


def test_a_part_of_a_batch_that_is_too_large_is_checked():
    def tight(x):
        if gradguard.is_checking() and len(x) > 4:
            raise torch.OutOfMemoryError("no room")
        return x

    sound = sound_and_caught(lambda factor: Net(nn.Sequential(Fault(factor), Apply(tight))), module="middle.0")
    assert "4 of its 16 examples" in str(sound.reports[0])


def test_a_step_that_sets_its_learning_rate_and_keeps_what_its_hooks_see():
    def build(factor):
        module, seen = Net(factor), []
        module.act.register_forward_hook(lambda *args: seen.append(args[-1].sum().item()))
        module.last.register_forward_hook(lambda *args: module.optimizers().param_groups[0].update(lr=0.01 / len(seen)))
        module.trace = lambda: seen
        return module

    sound_and_caught(build)


def test_torchscript_and_function_transforms():
    sound_and_caught(
        lambda factor: Net(
            nn.Sequential(
                Fault(factor), torch.jit.script(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout()))
            )
        ),
        module="middle.0",
    )
    slope = torch.vmap(torch.func.grad(lambda row: row.sin().prod().tanh() + row.square().sum()))
    sound_and_caught(lambda factor: Net(nn.Sequential(Fault(factor), Apply(slope))), module="middle.0")


def test_a_fruitless_search_for_extensions_is_repeated_only_in_an_audit(monkeypatch):
    searches, script = [], torch.jit.trace(lambda x: x.sin() * x, torch.ones(1))
    monkeypatch.setattr("gradguard.replay.replay.bindings_in", lambda *args: searches.append(args[1]) or [])
    fit(Net(Apply(lambda x: script(x).tanh())), guard := GradGuard(every_n_steps=1), data=batches(17))
    assert all(guard.reports) and len(searches) == 2


NOISE = np.random.default_rng(0)


def test_state_in_odd_places():
    class Odd(Net):
        def __init__(self, factor):
            super().__init__(factor)
            NOISE.bit_generator.state = np.random.default_rng(0).bit_generator.state
            self.records, self.numbers = [{"priority": 1.0} for _ in range(2000)], array.array("d")
            self.large, numbers = torch.zeros(2_000_000), itertools.count(1)
            self.loader = torch.utils.data.DataLoader(
                range(99), shuffle=True, generator=torch.Generator().manual_seed(0)
            )
            self.take = lambda: next(numbers)

        def loss(self, batch):
            self.records[7]["priority"] /= 2
            self.large.numpy()[3] += 1
            self.numbers.append(NOISE.random() + self.take() + next(iter(self.loader)).item())
            return super().loss(batch) * self.numbers[-1]

        def trace(self):
            return self.records[7], self.large[3].item(), self.numbers.tolist()

    sound_and_caught(Odd)


def test_an_iterator_in_a_tuple_loses_no_item():
    class Paired(SecondStream):
        def __init__(self):
            super().__init__(1.0, None)
            del self.stream
            self.pair = (iter(torch.randn(9, 8)), None)

        stream = property(lambda self: self.pair[0], lambda self, value: None, lambda self: None)

    assert_passes(harmless(Paired), at_least=3)


def test_a_teacher_that_the_step_averages_with_one_foreach_call():
    class MeanTeacher(Net):
        def __init__(self, factor):
            super().__init__(factor)
            average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
            self.teacher = torch.optim.swa_utils.AveragedModel(self.last, multi_avg_fn=average)

        def loss(self, batch):
            self.teacher.update_parameters(self.last)
            with torch.no_grad():
                target = self.teacher(torch.ones(32))
            return super().loss(batch) + (self(batch[0]) - target).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam([*self.first.parameters(), *self.last.parameters()], 1e-2)

    assert max(report.distance for report in sound_and_caught(MeanTeacher).reports) < 1e-4


def test_a_weight_that_is_wrapped_in_a_new_parameter_loses_its_gradient():
    class Rewrapping(Net):
        def loss(self, batch):
            return super().loss(batch) + nn.Parameter(self.last.weight).square().sum()

    assert list(first_report(Rewrapping()).broken) == ["last.weight"]


def test_a_detach_for_logging_is_no_cut_when_the_forward_rounds_coarsely():
    class Logging(Net):
        def loss(self, batch):
            self.log("size", self(batch[0]).detach().abs().mean())
            return super().loss(batch)

    for seed in range(10):
        torch.manual_seed(seed)
        report = first_report(Logging(Apply(lambda x: (x + 20_000 - 20_000).sin())), batches(1, seed=seed))
        assert (report.verdict, report.cuts) == ("pass", ())


def test_a_step_that_insists_on_the_float64_that_it_asked_for():
    def carefully(x):
        wide = x.double()
        assert wide.dtype == torch.float64 and x.dtype == torch.float32
        return wide.sin().float()

    sound_and_caught(lambda factor: Net(nn.Sequential(Apply(carefully), Fault(factor))), module="middle.1")


def test_state_with_a_graph_that_the_next_step_resets_in_place():
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("charge", torch.zeros(16, 32))

        def forward(self, x):
            self.charge.zero_().detach_()
            self.charge = self.charge / 2 + x
            return self.charge.tanh()

    sound_and_caught(lambda factor: Net(nn.Sequential(Leaky(), Fault(factor))), module="middle.1")


def test_backwards_that_make_up_for_each_other_are_not_blamed_beside_a_fault():
    class Undo(Scale):
        @staticmethod
        def backward(ctx, grad):
            return grad / ctx.factor, None

    class Do(Scale):
        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    pair = Apply(lambda x: Do.apply(Undo.apply(x, 3.0), 3.0))
    sound_and_caught(lambda factor: Net(nn.Sequential(Fault(factor), pair)), module="middle.0")


def test_a_tuple_whose_length_cannot_be_asked_for():
    class Fixed(tuple):
        def __len__(self):
            raise NotImplementedError

    def build():
        (net := Net()).kinds = Fixed((1, [2]))
        return net

    assert_passes(harmless(build))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_hooks_that_collect_activations_and_gradients_keep_nothing_from_a_replay(precision):
    class Collecting(Net):
        def __init__(self, factor):
            super().__init__(factor)
            self.last.register_forward_hook(lambda layer, args, out: layer.inputs.append(args[0].detach()))
            self.last.register_full_backward_hook(self.collect)
            self.last.inputs, self.sums = [], []

        def collect(self, layer, grad_in, grad_out):
            self.last.weight.of_rows = [*getattr(self.last.weight, "of_rows", []), layer.inputs.pop()]

        def on_before_optimizer_step(self, optimizer):
            (rows,) = vars(self.last.weight).pop("of_rows")
            self.sums.append(rows.sum().item())

        def trace(self):
            return self.sums, len(self.last.inputs)

    sound_and_caught(Collecting, precision=precision)

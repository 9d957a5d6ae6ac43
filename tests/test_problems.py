"""What goes wrong between backward and the weights, beside the unusual loops that are right."""

import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins.precision import MixedPrecision
from torch import nn

from gradguard import BrokenGradientError, GradGuard, GradGuardWarning, LoopGuard
from gradguard.decide.problems.alteration import altered
from gradguard.guard.update.looks import Look
from tests import slips
from tests.helpers import Apply, Net, batches, bits, fit, harmless, line_of
from tests.slips import problems_of
from tests.test_dashboard import events, series


def train(body, net=None, optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1), count=5, **options):
    """``body(loss, net, optimizer, index)`` is one batch of a plain loop, and ``loss()`` a forward pass."""
    net = net or Net()
    optimizer, dtype = optimizer(net), net.first.weight.dtype
    with LoopGuard(net, optimizer, **{"evidence": False, **options}) as guard:
        for index, (x, y) in enumerate(batches(count)):
            body(lambda x=x, y=y: guard.run(net.loss, (x.to(dtype), y)), net, optimizer, index)
    return guard


def kinds(guard):
    return {problem.kind for problem in problems_of(guard)}


def between(change):
    def body(loss, net, optimizer, index):
        loss().backward()
        change(net)
        optimizer.step()
        optimizer.zero_grad()

    return body


usual = between(lambda net: None)


@pytest.mark.parametrize("slip", slips.SLIPS)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_each_kind_is_found_by_the_default_schedule_and_changes_nothing(slip, precision):
    def build():
        monkeypatch.undo()
        slip(monkeypatch, net := Net())
        return net

    options, monkeypatch = {"every_n_steps": None, "independent_samples": True}, pytest.MonkeyPatch()
    try:
        run = harmless(build, options, lambda: batches(17), precision=precision)
    finally:
        monkeypatch.undo()
    slips.assert_found(run, slip)


def unit_wise(net):
    for p in net.parameters():
        p.grad.mul_((0.01 / p.grad.norm(dim=-1, keepdim=True)).clamp(max=1))


CLIPPING = {
    "norm": lambda net: nn.utils.clip_grad_norm_(net.parameters(), 1e-3),
    "value": lambda net: nn.utils.clip_grad_value_(net.parameters(), 1e-3),
    "each layer": lambda net: [nn.utils.clip_grad_norm_(part.parameters(), 0.01) for part in (net.first, net.last)],
    "each row": unit_wise,
    "by tokens": lambda net: [p.grad.mul_(3.7) for p in net.parameters()],
}
CHANGES = {
    "opposite": lambda net: nn.utils.clip_grad_norm_(net.parameters(), -1.0),
    "multiplied by zero": lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.0),
    "fixed factor": lambda net: net.first.weight.grad.mul_(0.5),
    "writes to .grad": lambda net: net.last.weight.grad.add_(torch.randn(4, 32) / 100),
    "concerns last.bias": lambda net: setattr(net.last.bias, "grad", None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CLIPPING)
def test_clipping_and_averaging_are_no_problem(name, dtype):
    assert not problems_of(train(between(CLIPPING[name]), Net().to(dtype), count=4))


@pytest.mark.parametrize("words", CHANGES)
def test_an_alteration_is_described_with_the_line_of_its_update(words):
    guard = train(between(CHANGES[words]))
    assert kinds(guard) == {"altered"}
    message = problems_of(guard)[0].message
    assert words in message and line_of(between, "optimizer.step()") in message


def sketch(gradient):
    return Look(gradient.device, {"w": gradient}).read()[0]


@given(st.integers(1, 300), st.integers(1, 300), st.floats(0.01, 4), st.floats(0, 0.999), st.integers(0, 99))
def test_clipping_any_gradient_is_no_alteration(rows, columns, limit, sparsity, seed):
    torch.manual_seed(seed)
    gradient = torch.randn(rows, columns) ** 3 * (torch.rand(rows, 1) > sparsity)
    for clipped in (gradient.clamp(-limit, limit), gradient.renorm(2, 0, limit), gradient * limit / 4):
        assert not altered(sketch(gradient), sketch(clipped.bfloat16()), 1.0)


@given(st.integers(0, 2999), st.integers(0, 99))
@example(408, 0)  # the row is in the sample
def test_a_change_to_one_row_shows_wherever_the_sample_lies(row, seed):
    torch.manual_seed(seed)
    gradient = torch.randn(3000, 8)
    changed = gradient.index_add(0, torch.tensor([row]), 8 * gradient[row, None].sign())
    assert altered(sketch(gradient), sketch(changed), 1.0)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("slip", ["", "cut to a norm", "still multiplied by the loss scale of 1024. Call"])
def test_a_loss_scaler(slip, fused):
    scaler = torch.amp.GradScaler("cpu", 1024.0)

    def body(loss, net, optimizer, index):
        scaler.scale(loss()).backward()
        if not slip:
            scaler.unscale_(optimizer)
        if "still" in slip:
            optimizer.step()
        else:
            nn.utils.clip_grad_norm_(net.parameters(), 1.0 if slip else 1e-4)
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()

    found = problems_of(train(body, optimizer=lambda net: torch.optim.Adam(net.parameters(), fused=fused)))
    assert bool(found) == bool(slip) and all(slip in problem.message for problem in found)


@pytest.mark.parametrize(("count", "scale"), [(20, 256.0), (9, 65536.0)])
def test_a_run_whose_every_update_is_skipped_gets_a_report(count, scale):
    scaler = torch.amp.GradScaler("cpu", scale)

    def body(loss, net, optimizer, index):
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    (report,) = train(body, Net(Apply(lambda x: x + (0 * x).sqrt())), count=count).reports
    assert report.verdict == "inconclusive"
    assert [(p.kind, p.parameters) for p in report.problems] == [("stalled", ("first.weight", "first.bias"))]


def clears_too_often(loss, net, optimizer, index):
    optimizer.zero_grad()
    loss().backward()
    if index % 3 == 2:
        optimizer.step()


def never_steps(loss, net, optimizer, index):
    optimizer.zero_grad()
    loss().backward()


@pytest.mark.parametrize("body", [clears_too_often, never_steps])
def test_a_dropped_pass_is_named_by_its_line(body):
    guard = train(body, count=9)
    assert kinds(guard) == {"dropped"} and line_of(body, ".backward()") in problems_of(guard)[0].message


def attacks(loss, net, optimizer, index):
    net(torch.ones(1, 8, requires_grad=True)).sum().backward()
    optimizer.zero_grad()
    usual(loss, net, optimizer, index)


def sums_elsewhere(loss, net, optimizer, index):
    sums = [0] * 4
    for _ in range(2):
        loss(torch.randn(16, 8)).backward()
        sums = [earlier + p.grad for earlier, p in zip(sums, net.parameters(), strict=True)]
        optimizer.zero_grad()
    for p, total in zip(net.parameters(), sums, strict=True):
        p.grad = total / 2
    optimizer.step()
    optimizer.zero_grad()


def skips_a_spike(loss, net, optimizer, index):
    loss().backward()
    if index != 3:
        optimizer.step()
    optimizer.zero_grad()


def adds_a_second_pass(loss, net, optimizer, index):
    between(lambda net: net.first.weight.square().sum().backward())(loss, net, optimizer, index)


@pytest.mark.parametrize("body", [attacks, sums_elsewhere, skips_a_spike, adds_a_second_pass])
def test_loops_that_are_right(body):
    assert not problems_of(train(body, count=6))


def two_optimizers(net):
    return [torch.optim.SGD(part.parameters(), 0.1) for part in (net.first, net.last)]


@pytest.mark.parametrize("clears", [False, True])
def test_another_optimizers_loss(clears):
    def body(loss, net, optimizers, index):
        loss().backward()
        optimizers[0].step()
        (net if clears else optimizers[0]).zero_grad()
        net.last(torch.randn(4, 32)).square().mean().backward()
        optimizers[1].step()
        optimizers[1].zero_grad()

    found = {(p.kind, p.parameters) for p in problems_of(train(body, optimizer=two_optimizers))}
    assert found == (set() if clears else {("stale", ("last.weight", "last.bias"))})


@pytest.mark.parametrize("every", [3, 100])
def test_a_second_optimizer_that_steps_less_often_or_never(every):
    def body(loss, net, optimizers, index):
        loss().backward()
        for optimizer in optimizers[: 1 + (index % every == every - 1)]:
            optimizer.step()
            optimizer.zero_grad()
        if every == 100:
            net.zero_grad()

    assert kinds(train(body, optimizer=two_optimizers, count=24)) == ({"unoptimized"} if every == 100 else set())


class Signs(torch.optim.Optimizer):
    """Steps of one size, rounded to 16 bits in one of three ways."""

    def __init__(self, parameters, rounding):
        super().__init__(parameters, {"lr": 2e-5})
        self.rounding = rounding

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            exact = p.float() - self.defaults["lr"] * p.grad.sign().float() + self.state[p].get("rest", 0)
            if self.rounding == "stochastic":
                exact = ((exact.view(torch.int32) + torch.randint(1 << 16, p.shape).int()) & -65536).view(torch.float32)
            p.copy_(exact)
            if self.rounding == "compensated":
                self.state[p]["rest"] = (exact - p).to(p.dtype)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
def test_updates_that_are_rounded_away(rounding):
    guard = train(usual, Net().bfloat16(), lambda net: Signs(net.parameters(), rounding), count=17)
    assert kinds(guard) == ({"stalled"} if rounding == "nearest" else set())


def test_a_warm_up_in_16_bits_is_no_stall():
    def body(loss, net, optimizer, index):
        optimizer.param_groups[0]["lr"] = 1e-6 * index
        usual(loss, net, optimizer, index)

    assert not problems_of(train(body, Net().bfloat16(), count=17))


class Similarities(Net):
    def forward(self, x):
        z = self.first(x)
        return self.middle(z @ z.T)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), torch.arange(16)) + 0 * self.last.bias.sum() * self.last.weight.sum()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.5))),
        lambda: Net(Apply(lambda x: (x - x.mean(0)) / x.std(dim=0))),
        Similarities,
    ],
)
def test_batch_statistics_and_losses_that_compare_samples_are_not_mixing(build):
    assert not problems_of(train(usual, build(), count=1, independent_samples=True))


@pytest.mark.parametrize("mixing", [lambda x: x.cumsum(0), lambda x: x.view(32, 16).T, lambda x: x + x.roll(-1, 0)])
def test_mixing_counts_only_if_samples_are_declared_independent(mixing):
    assert kinds(train(usual, Net(Apply(mixing)), count=1, independent_samples=True)) == {"mixed"}
    assert not problems_of(train(usual, Net(Apply(mixing)), count=1))


def test_a_problem_is_told_once_and_everywhere(monkeypatch, caplog):
    slips.stale(monkeypatch, net := Net())
    alerts, logger = [], TensorBoardLogger("logs")
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.INFO, "gradguard"):
        warnings.simplefilter("always")
        fit(net, GradGuard(every_n_steps=1, alerts=[alerts.append]), data=batches(4), logger=logger)
    (warning,) = (str(each.message) for each in caught if each.category is GradGuardWarning)
    assert "zero_grad()" in warning and 'GradGuard(allow=["problem:stale"])' in warning
    assert [[problem.kind for problem in report.problems] for report in alerts] == [["stale"]]
    assert series(logger.log_dir, "gradguard/problems")[-1] == (3, 1)
    assert b"stale" in events(logger.log_dir).Tensors("gradguard/alerts/text_summary")[0].tensor_proto.string_val[0]
    assert "1 open problem (stale); 4 checks (4 pass" in caplog.messages[-1]


def test_a_kind_can_be_declared_deliberate():
    assert not problems_of(train(between(CHANGES["opposite"]), allow=["problem:altered"], problems="fail"))
    assert not problems_of(train(between(CHANGES["concerns last.bias"]), exclude="last.*"))
    with pytest.raises(ValueError, match="Did you mean 'altered'"):
        GradGuard(allow=["problem:alterd"])


@pytest.mark.parametrize("on_failure", ["raise", "stop"])
def test_as_a_failure_it_stops_the_run_before_the_update(on_failure, monkeypatch):
    slips.altered(monkeypatch, net := Net())
    before, guard = bits(net.last.weight), GradGuard(problems="fail", on_failure=on_failure)
    with pytest.raises(BrokenGradientError) if on_failure == "raise" else pytest.warns(GradGuardWarning):
        fit(net, guard)
    (report,) = guard.reports
    assert report.verdict == "fail" and "problem:altered" in str(report) and bits(net.last.weight) == before


def test_one_that_shows_only_after_the_update_stops_the_run_then(monkeypatch):
    slips.unoptimized(monkeypatch, net := Net())
    trainer = fit(net, guard := GradGuard(problems="fail", on_failure="stop"), data=batches(9))
    assert trainer.global_step == 2 and guard.reports[-1].verdict == "fail"


def test_pytorch_is_left_as_it_was_between_checks():
    def parts():
        return [id(part) for part in (torch.autograd.backward, *vars(torch.amp.GradScaler).values())]

    before, untouched = parts(), []
    train(lambda *args: (usual(*args), untouched.append(parts() == before)), count=8, every_n_steps=5)
    assert untouched == [False, False, True, True, True, False, True, True] and parts() == before


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["after unscale_", "before step", "twice by hand", "once by hand", "by 1000 tokens"])
def test_a_gradient_that_is_divided_twice_by_the_loss_scale(way, fused):
    scaler = torch.amp.GradScaler("cpu", 1024.0)

    def body(loss, net, optimizer, index):
        scaler.scale(loss()).backward()
        if way in ("after unscale_", "by 1000 tokens"):
            scaler.unscale_(optimizer)
        for p in net.parameters():
            p.grad /= {"twice by hand": 1024**2, "by 1000 tokens": 1000}.get(way, 1024)
        if "hand" in way:
            optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()

    found = problems_of(train(body, optimizer=lambda net: torch.optim.Adam(net.parameters(), fused=fused), count=2))
    is_wrong = way not in ("once by hand", "by 1000 tokens")
    assert ["divided twice" in problem.message for problem in found] == [True] * is_wrong


def through_both(loss, net):
    loss().backward()


def critics_own(loss, net):
    net.last(net.first(torch.randn(4, 8)).detach()).square().mean().backward()


def with_the_critic_frozen(loss, net):
    loss().backward(inputs=list(net.first.parameters()))


def with_the_critics_put_back(loss, net):
    kept = [p.grad.clone() for p in net.last.parameters()]
    loss().backward()
    net.last.weight.grad, net.last.bias.grad = kept


def penalty(loss, net):
    sum(p.square().sum() for p in net.last.parameters()).backward()


def trunks_own(loss, net):
    net.first(torch.randn(4, 8)).square().mean().backward()


def with_or_without_the_first_layer(loss, net):
    for each in (loss(), net.last(torch.randn(4, 32)).square().mean()):
        each.backward()


@pytest.mark.parametrize(
    ("passes", "is_stale"),
    [
        ((through_both, critics_own), True),
        ((critics_own, through_both), True),
        ((with_the_critic_frozen, critics_own), False),
        ((critics_own, with_the_critics_put_back, critics_own), False),
        ((through_both,), False),
        ((through_both, penalty), False),
        ((through_both, trunks_own), False),
        ((with_or_without_the_first_layer,), False),
    ],
)
def test_a_generators_gradient_that_stays_in_the_critic_through_a_window(passes, is_stale):
    def body(loss, net, optimizers, index):
        for each in passes:
            each(loss, net)
        for optimizer in optimizers if index % 2 else ():
            optimizer.step()
            optimizer.zero_grad()

    found = {(p.kind, p.parameters) for p in problems_of(train(body, optimizer=two_optimizers, count=4))}
    assert found == ({("stale", ("last.weight", "last.bias"))} if is_stale else set())


@pytest.mark.parametrize("toggles", [False, True])
def test_a_gan_that_accumulates_under_lightning(toggles):
    class Gan(Net):
        def training_step(self, batch, batch_idx):
            making, judging = self.optimizers()
            self.manual_backward(self.last(self.first(batch[0]).detach()).square().mean())
            if toggles:
                self.toggle_optimizer(making)
            self.manual_backward(self.loss(batch))
            self.untoggle_optimizer(making)
            for optimizer in (making, judging) if batch_idx % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return two_optimizers(self)

    (gan := Gan()).automatic_optimization = False
    fit(gan, guard := GradGuard(), data=batches(2))
    assert kinds(guard) == (set() if toggles else {"stale"})


def test_a_hook_that_unscales_what_lightning_has_unscaled():
    class Unscaling(Net):
        def on_before_optimizer_step(self, optimizer):
            for p in self.parameters():
                p.grad /= 1024

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))
    fit(Unscaling(), guard := GradGuard(), data=batches(2), plugins=plugin)
    assert ["divided twice" in problem.message for problem in problems_of(guard)] == [True]

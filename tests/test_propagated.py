"""Checks after a tensor's first one, which carry differences through a float32 replay."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from math import isnan
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradguard import GradGuard, _torch
from gradguard.replay.attention import routing, spelt
from gradguard.replay.journal import Journal
from gradguard.replay.propagation import differences
from gradguard.replay.propagation.propagator import Propagator
from gradguard.replay.replay import Replay
from tests.fuzz.layers import Residual
from tests.helpers import FIRST, Apply, Net, Scale, assert_passes, batches, fit, harmless

STEP = 1e-8
ROWS = torch.tensor([2, 0, 2])


class Along:
    def __init__(self, directions):
        self.directions = directions

    def moves(self, name):
        return True

    def apply(self, name, values, gain=1.0):
        values.add_(self.directions[int(name)], alpha=gain * STEP)


def carried_slope(function, inputs, directions):
    propagator, inputs = Propagator(Along(directions), Journal()), [tensor.clone() for tensor in inputs]
    for position, tensor in enumerate(inputs):
        propagator.apply(str(position), tensor)
    with propagator:
        loss = function(*inputs).sin().sum()
    return propagator.difference_in(loss) / STEP


def true_slope(function, inputs, directions):
    def at(step):
        return function(*(x.double() + step * d.double() for x, d in zip(inputs, directions, strict=True))).sin().sum()

    return float(at(1e-6) - at(-1e-6)) / 2e-6


def written_through_views(a, b):
    out = a.new_zeros(4, 6)
    out[1:3] = a[:2] * 3
    out.t()[::2] += b.t()[:3]
    out[0].mul_(a[3]).tanh_()
    return out.mul_(out)


def attend(a, b, heads=2, **options):
    """Fused in float64, which is the truth here, and spelt out in float32 as a replay does it."""
    query, key = a.view(1, 2, 4, 3), b.view(1, 2, 4, 3)[:, :heads]
    if a.dtype == torch.float64:
        return F.scaled_dot_product_attention(query, key, key, **options)
    call = routing._Arguments(query, key, key, **options)
    without_dropout = SimpleNamespace(mask=lambda: None)
    attention = spelt.Attention(without_dropout, call.is_causal, call.scale or 3**-0.5, lambda x: x, nullcontext)
    return attention.attend(*call.operands(a.dtype))


FUNCTIONS = {
    "sums with numbers": lambda a, b: 3 - (a + 2).sub(b[0], alpha=2),
    "products": lambda a, b: torch.addmm(a[0, :4], a, b.t(), beta=2, alpha=0.5) * b[:, :4],
    "a product of constants": lambda a, b: torch.addmm(a[:, :4], a.new_ones(4, 2), a.new_ones(2, 4)),
    "quotients": lambda a, b: a / 3 + 1 / (b * b + 1) + a / (b.exp() + 1),
    "convolution": lambda a, b: F.conv1d(a[None], b.view(2, 4, 3), a[0, :2], padding=1),
    "padding and masks": lambda a, b: F.pad(a, (1, 1), value=5.0).masked_fill(a.new_ones(4, 8).tril() > 0, 2.0),
    "where": lambda a, b: torch.where(a.new_ones(6).cumsum(0) > 3, a, 7.0) + torch.cat([b[:2], b.new_ones(2, 6)]),
    "indices": lambda a, b: a.index_add(0, ROWS, b[:3]).index_put((ROWS,), a[1], accumulate=True)[ROWS],
    "scatter with a product": lambda a, b: a.scatter_reduce(0, ROWS[:, None], b, "prod"),
    "cross entropy": lambda a, b: F.cross_entropy(a[:3] * b[:3], ROWS),
    "softmax with a dtype": lambda a, b: a.softmax(1, a.dtype) * b.log_softmax(0),
    "layer norm": lambda a, b: F.layer_norm(a, (6,), b[0], b[1]),
    "batch norm": lambda a, b: F.batch_norm(a, a.new_zeros(6), a.new_ones(6), b[0], b[1], training=True),
    "broadcast": lambda a, b: torch.atan2(a[:, None, :], b[None, :, :1].exp()),
    "in place": written_through_views,
    "a tensor with itself": lambda a, b: (c := a * 1).add_(c).addcmul_(c, b),
    "attention": attend,
    "causal attention": lambda a, b: attend(a, b, is_causal=True, scale=0.7),
    "attention with a mask": lambda a, b: attend(a, b, attn_mask=a.new_ones(4, 4).triu()),
    "grouped attention": lambda a, b: attend(a, b, heads=1, enable_gqa=True),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@given(st.integers(0, 999), st.sampled_from([1, 7, 1000]))
def test_a_carried_difference_is_the_float64_one_in_pieces_of_any_size(name, seed, piece):
    values = torch.randn(4, 4, 6, generator=torch.Generator().manual_seed(seed))
    arguments = FUNCTIONS[name], values[:2], values[2:]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(differences, "PIECE_ON_CPU", piece)
        patch.setattr(spelt, "MOST_SCORES", piece)
        assert carried_slope(*arguments) == pytest.approx(true_slope(*arguments), rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: a * a[0, 0].item(),
        lambda a: torch.fft.fft(a).real,
        lambda a: a.bfloat16().float(),
        lambda a: a + torch.empty_like(a),
        lambda a: a.to_sparse().to_dense(),
        lambda a: torch.add(a, a, out=torch.zeros(4, 6)),
        lambda a: F.rrelu(a, training=True),
        lambda a: torch.zeros(1 << 21)[:24].copy_(a.flatten()),
        lambda a: (F.batch_norm(a, mean := torch.zeros(6), torch.ones(6), training=True), mean)[1],
    ],
)
def test_a_difference_that_cannot_be_carried_is_unknown_and_never_zero(function):
    assert isnan(carried_slope(function, *torch.randn(2, 1, 4, 6)))


@pytest.fixture
def replays(monkeypatch):
    """The plans of each check's replays."""
    checks, attempt = {}, Replay._attempt

    def noted(self, plan, *args):
        checks.setdefault(self, []).append(plan)
        return attempt(self, plan, *args)

    monkeypatch.setattr(Replay, "_attempt", noted)
    return checks.values()


def in_float64(replays):
    return [sum(plan.dtype == torch.float64 for plan in plans) for plans in replays]


def usual_layers():
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder.self_attn.dropout = 0.0
    convolution = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU()
    return Net(nn.Sequential(nn.Unflatten(1, (4, 8)), *convolution, encoder, nn.Flatten()))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_only_the_first_check_runs_in_float64(precision, replays):
    run = harmless(usual_layers, data=lambda: batches(4), precision=precision)
    assert_passes(run, at_least=4)
    assert in_float64(replays)[0] > 0
    assert in_float64(replays)[1:] == [0, 0, 0]
    assert run.reports[-1].smallest_fault <= (0.01 if precision == "32-true" else 0.3)


def test_no_product_of_a_later_check_is_in_float64():
    class Products(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if any(word in func.__name__ for word in ("mm", "matmul", "convolution", "attention")):
                dtypes.setdefault(len(guard.reports), set()).add(args[1].dtype)
            return result

    dtypes, guard = {}, GradGuard(every_n_steps=1)
    with Products():
        fit(usual_layers(), guard, data=batches(2))
    assert dtypes.pop(0) == {torch.float32, torch.float64}
    assert set.union(*dtypes.values()) == {torch.float32}


class Late(Net):
    """The step adds ``weight`` times ``term``. It runs the same code throughout, and the weight starts at zero."""

    def __init__(self, term):
        super().__init__(Apply(lambda x: x + self.weight * term(self, x)))
        self.weight = 0.0

    def on_train_batch_start(self, batch, batch_idx):
        self.weight = float(batch_idx >= 2)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_fault_of_one_percent_that_begins_later_is_caught(precision, replays):
    run = harmless(lambda: Late(lambda module, x: Scale.apply(x, 1.02)), precision=precision)
    assert (run.verdicts, in_float64(replays)[1]) == (["pass", "pass", "fail"], 0)
    assert set(run.reports[2].broken) == FIRST


def in_inference_mode(x):
    with torch.inference_mode():
        x = x.t().reshape(-1)
    return x.clone().view(32, -1).t()


@pytest.mark.parametrize(
    "term",
    [
        lambda module, x: x.detach(),
        lambda module, x: x * x.abs().mean().item(),
        lambda module, x: torch.tensor(x.tolist()),
        lambda module, x: torch.from_numpy(x.detach().numpy().copy()),
        lambda module, x: x * torch.tensor([x.abs().mean()]),
        lambda module, x: 9 * x * x.new([x.abs().mean()]),
        lambda module, x: F.max_pool2d(x.detach().t()[None], 1)[0].t(),
        lambda module, x: in_inference_mode(x),
        lambda module, x: torch.autograd.Variable(module.first.bias),
    ],
)
def test_a_value_that_leaves_the_graph_and_matters_only_later_is_not_taken_for_a_constant(term):
    first, second, third = harmless(lambda: Late(term)).reports
    assert first and second and not second.cuts
    assert third.cuts or third.verdict == "fail"


def in_a_thread(x):
    """Like a C++ extension, another thread is out of every mode's sight."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x.detach() * 1).result()


def test_new_code_gets_a_whole_float64_forward():
    class Branching(Net):
        def training_step(self, batch, batch_idx):
            self.middle = Apply(lambda x: x + in_a_thread(x) if batch_idx == 2 else x)
            return self.loss(batch)

    assert harmless(Branching).verdicts == ["pass", "pass", "fail"]


def test_what_the_carrier_cannot_see_is_found_within_sixteen_checks():
    guard = GradGuard(every_n_steps=1, on_failure="warn", evidence=False)
    fit(Late(lambda module, x: in_a_thread(x)), guard, data=batches(17))
    assert guard.reports[-1].verdict == "fail"


def test_a_loss_that_is_rebuilt_from_a_number_has_no_known_difference():
    propagator, x = Propagator(Along([torch.ones(2)]), Journal()), torch.ones(2)
    propagator.apply("0", x)
    with propagator:
        loss = torch.tensor(x.sum().item())
    assert isnan(propagator.difference_in(loss))


def test_no_difference_waits_for_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        fit(usual_layers(), GradGuard(every_n_steps=1))
        assert not [found for found in gc.get_objects() if type(found) is differences.Call]
    finally:
        gc.enable()


def test_numbers_that_are_logged_after_the_loss_cost_nothing(replays):
    class Logging(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss.item() + self.first.weight.detach().numpy().mean())
            return loss

    assert_passes(harmless(Logging))
    assert in_float64(replays) == [2, 0, 0]


def test_a_known_cut_is_held_without_float64(replays):
    run = harmless(lambda: Net(Apply(lambda x: x + x.detach())))
    assert [len(report.cuts) for report in run.reports] == [1, 1, 1]
    assert in_float64(replays)[1:] == [0, 0]


def test_a_step_that_cannot_be_carried_is_tried_once(replays):
    assert_passes(harmless(lambda: Net(Apply(lambda x: torch.fft.fft(x).real)), data=lambda: batches(6)))
    assert [sum(plan.propagated for plan in plans) for plans in replays] == [0, 1, 0, 0, 0, 0]


def test_a_step_of_many_tiny_operators_stays_in_float64(replays):
    assert_passes(harmless(lambda: Net(nn.Sequential(*[nn.Hardtanh()] * 250))))
    assert in_float64(replays) == [2, 2, 2]


def test_a_forward_that_rounds_coarsely_needs_no_audit(replays):
    """As GPT-2's does, whose logits lie around -100."""
    for seed in range(8):
        torch.manual_seed(seed)
        fit(Net(Apply(lambda x: (x + 6000 - 6000).sin())), guard := GradGuard(), data=batches(1, seed=seed))
        assert guard.reports[0]
    assert not any(plan.backward for plans in replays for plan in plans)
    assert any(plan.propagated for plans in replays for plan in plans)


def test_gradients_behind_tiny_layer_scales_seldom_need_a_backward_in_float64(replays):
    def block():
        branch = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        return Residual(branch, torch.full((32,), 1e-7))

    for seed in range(8):
        torch.manual_seed(seed)
        module = Net(nn.Sequential(*(block() for _ in range(8))))
        fit(module, guard := GradGuard(), data=batches(1, seed=seed))
        assert len(guard.reports[0].checked) == len(list(module.parameters()))
    assert sum(any(plan.backward and plan.dtype == torch.float64 for plan in plans) for plans in replays) <= 2


def test_a_bias_before_batch_norm_is_examined_once(replays):
    run = harmless(lambda: Net(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))), data=lambda: batches(5))
    assert [report.unexercised for report in run.reports] == [("middle.0.bias",)] * 5
    assert [len(plans) for plans in replays][1:] == [2] * 4


def test_an_operator_that_c_plus_plus_calls_may_hide_a_read_of_memory():
    script = torch.jit.script(nn.Softsign())
    seen = []

    class Seen(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(_torch.bypassed_function_modes())
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with torch.device("cpu"), Seen():
        x.abs()
        script(x)
    assert seen[0] is False and seen[1:] and all(seen[1:])

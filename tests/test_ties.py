"""Operators without a rule of their own, on ties and kinks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradguard import check_function
from tests.helpers import Apply, Fault, Net, Scale, assert_names, assert_passes, batches, harmless

ROWS = torch.arange(64) % 4
WINNERS = {
    "scatter_reduce": lambda x: x.new_zeros(4, 32).scatter_reduce(0, ROWS[:, None].expand_as(x), x, "amax")[ROWS],
    "index_reduce": lambda x: x.new_zeros(4, 32).index_reduce(0, ROWS, x, "amin")[ROWS],
    "aminmax": lambda x: x.view(4, 16, 32).aminmax(dim=1).max[ROWS],
}


def winners(name):
    try:
        WINNERS[name](torch.randn(64, 32, requires_grad=True)).sum().backward()
    except RuntimeError as error:
        if "is not implemented" not in str(error):
            raise
        pytest.skip(f"this PyTorch does not differentiate {name}")
    return WINNERS[name]


def in_bfloat16(*layers):
    return harmless(lambda: Net(nn.Sequential(*layers)), data=lambda: batches(2, 64), precision="bf16-mixed")


@pytest.mark.parametrize("name", WINNERS)
@pytest.mark.slow
def test_ties_that_only_16_bits_make_are_no_fault_and_hide_none(name):
    assert_passes(in_bfloat16(Fault(), Apply(winners(name))))
    assert_names(in_bfloat16(Fault(1.02), Apply(WINNERS[name])), "middle.0")
    assert_names(in_bfloat16(Apply(WINNERS[name]), Fault(1.02)), "middle.1")


@pytest.mark.parametrize("name", ["aminmax", "scatter_reduce"])
def test_an_operator_on_ties_still_fails_if_what_it_has_saved_is_overwritten(name):
    pick = winners(name)

    def spoilt(x):
        x = x * 1
        largest = pick(x)
        x.data.copy_(x.data.flip(0))
        return largest

    assert in_bfloat16(Apply(spoilt)).reports[0].verdict == "fail"


def sampled_at_its_pixels(images, shift):
    grid = F.affine_grid((torch.eye(2, 3) + shift).expand(2, 2, 3), images.shape, align_corners=False)
    return F.grid_sample(images, grid.to(images.dtype), align_corners=False)


def test_either_side_of_a_kink_is_right_and_a_fault_beside_it_is_not():
    images, shift = torch.rand(2, 1, 8, 8, dtype=torch.float64), torch.zeros(2, 3, dtype=torch.float64)

    def overwritten(shift):
        out = sampled_at_its_pixels(images, shift).exp()
        squared = out * out
        out.data.mul_(1.1)
        return squared

    assert check_function(lambda shift: sampled_at_its_pixels(images, shift), shift.requires_grad_())
    assert not check_function(lambda shift: sampled_at_its_pixels(images, Scale.apply(shift, 1.02)), shift)
    assert check_function(overwritten, shift).broken


def test_distances_of_points_to_themselves_hide_no_fault():
    x = torch.randn(8, 4, requires_grad=True)
    assert check_function(lambda x: torch.cdist(x, x, p=1), x)
    assert check_function(lambda x: torch.cdist(y := Scale.apply(x, 1.02), y, p=1), x).broken


@pytest.mark.parametrize("factor", [1.0, 1.02])
def test_an_operator_that_saves_its_winners_only_for_a_gradient(factor):
    edges = (torch.rand(64, 64) < 0.2).float().to_sparse_csr()
    run = in_bfloat16(Fault(factor), Apply(lambda x: torch.sparse.mm(edges, x.float(), "amax")))
    assert_passes(run) if factor == 1 else assert_names(run, "middle.0")


def test_indices_that_do_not_come_again_never_reach_a_backward(monkeypatch):
    monkeypatch.setattr("gradguard.tape.operators._SAVES_ON_DEMAND", ())
    edges = torch.eye(64).to_sparse_csr()
    run = in_bfloat16(Apply(lambda x: torch.sparse.mm(edges, x.float(), "amax")))
    assert all("gives no indices" in report.reason for report in run.reports)

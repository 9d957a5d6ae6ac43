"""A check freezes Python's collector, which must go on as it would have without us."""

import gc
import sys
import weakref

import pytest
import torch.nn.functional as F

from tests.helpers import Apply, Fault, Net, assert_passes, first_report, harmless


@pytest.fixture
def full_collections():
    seen = []

    def note(phase, info):
        if phase == "start" and info["generation"] == 2 and not gc.get_freeze_count():
            seen.append(info)

    gc.callbacks.append(note)
    yield seen
    gc.callbacks.remove(note)


def finished_fits(count):
    """Each model holds a twentieth of the heap in floats, which the collector does not count."""
    size, models = sys.getallocatedblocks() // 20, []
    for _ in range(count):
        model = Net()
        model.ballast = tuple(map(float, range(size)))
        assert first_report(model).verdict == "pass"
        models.append(weakref.ref(model))
    return models


def test_finished_fits_do_not_pile_up():
    assert [model() for model in finished_fits(8)[:3]] == [None] * 3


def test_a_collector_that_the_user_turned_off_frees_none_of_their_objects():
    gc.disable()
    try:
        assert all(model() is not None for model in finished_fits(4))
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_checks_on_a_steady_heap_do_not_walk_all_of_it(full_collections):
    assert_passes(harmless(Net, max_epochs=7), at_least=21)
    assert len(full_collections) <= 2  # one of Python's own, and one for what earlier tests left


CALLS = {
    "dropout": lambda x: F.dropout(x, 0.1),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    "function": Fault(),
    "cut": lambda x: x - x.detach().amax().item() * 0,
}
OUTLIVED = []
"""A global, so that no check puts it back."""


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("call", CALLS)
def test_a_layers_locals_go_when_it_returns_and_wait_for_no_collection(call, precision):
    def layer(x):
        local = set()
        return CALLS[call](x), weakref.ref(local)

    def noting(x):
        x, local = layer(x)
        OUTLIVED.append(local() is not None)
        return x

    OUTLIVED.clear()
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        assert first_report(Net(Apply(noting)), trainer={"precision": precision}).verdict == "pass"
    finally:
        gc.set_threshold(*thresholds)
    assert len(OUTLIVED) > 2 and not any(OUTLIVED)

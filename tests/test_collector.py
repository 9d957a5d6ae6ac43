"""A check freezes Python's collector, which must go on as it would have without us."""

import gc
import sys
import weakref

import pytest

from tests.helpers import Net, assert_passes, first_report, harmless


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

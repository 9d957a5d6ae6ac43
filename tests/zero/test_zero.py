import pytest

from tests.zero.scenarios import SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_zero(name):
    SCENARIOS.require(name)

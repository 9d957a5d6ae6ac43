import pytest

from tests.script.running import execute, watched
from tests.script.scripts import SCRIPTS


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_healthy_script_passes_and_is_unchanged(name):
    tensors, script = SCRIPTS[name]
    plain, guard = execute(script), watched(script)
    assert guard.printed == plain
    assert {report.verdict for report in guard.reports} == {"pass"}, guard.reports
    assert not any(report.problems for report in guard.reports), guard.reports
    assert len({name for report in guard.reports for name in report.checked}) == tensors


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.slow
def test_a_fault_of_five_percent_is_named(name):
    reports = watched(SCRIPTS[name][1], 1.05).reports
    assert {site.operation for report in reports for site in report.culprits} == {"Skew.backward"}, reports

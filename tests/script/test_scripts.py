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


@pytest.mark.slow
def test_inductors_code_is_compiled_once_and_draws_as_it_would():
    script = """
    torch._dynamo.reset(), torch._dynamo.utils.counters.clear()
    model = mlp(4, 2, nn.Dropout(0.1))
    optimizer, loss_of = torch.optim.Adam(model.parameters()), torch.compile(lambda x: model(x).square().mean())
    for _ in range(5):
        update(optimizer, Skew.apply(loss_of(torch.randn(64, 4))))
    print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    show(model)
    """
    plain, guard = execute(script), watched(script)
    assert guard.printed == plain and guard.reports and all(guard.reports), guard.reports

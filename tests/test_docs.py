import inspect
import re
import runpy

import pytest

import gradguard
from examples import digits
from tests.helpers import ROOT, Net, batches, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(page, **scope):
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), scope)
    return scope


WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name != "hosts.md"]
"""That one needs other packages, and ``tests/hosts`` runs it."""


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, monkeypatch):
    monkeypatch.setenv("SLACK_WEBHOOK", "http://127.0.0.1:9/unused")
    scope = run_page(page, model=Net(), data=loader(batches()), Net=Net)
    assert "gradguard" in " ".join(str(getattr(value, "__module__", value)) for value in scope.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_public_name_option_and_field_is_in_the_reference():
    text = (ROOT / "docs/api.md").read_text()
    fields = [name for name in gradguard.Report.__dataclass_fields__ if not name.startswith("_")]
    for name in [*gradguard.__all__, *inspect.signature(gradguard.GradGuard).parameters, *fields]:
        assert re.search(rf"`{name}\b", text), name


def test_the_demo_stops_the_broken_run_with_the_readmes_message(capsys):
    digits.main("logs")
    (where,) = re.findall(r"where +(.*) \(.*(digits\.py:\d+)\)", capsys.readouterr().out)
    assert all(part in (ROOT / "README.md").read_text() for part in where)


def test_the_falling_loss_example_leads_to_its_line(capsys):
    runpy.run_path(str(script := ROOT / "examples/falling_loss.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+),", printed).groups())
    assert last < first / 4
    assert (
        "preserve_rng_state=False"
        in script.read_text().splitlines()[int(re.search(r"falling_loss\.py:(\d+)", printed)[1]) - 1]
    )

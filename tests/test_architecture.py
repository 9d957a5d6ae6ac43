import ast
import graphlib

from gradguard import constants
from tests.helpers import ROOT

BASE = [
    "constants",
    "_torch",
    "_patches",
    "message",
    "dashboard",
    "report",
    "errors",
    "tensors",
    "progress",
    "arguments",
    "allow",
    "measurement",
    "observation",
]
FLOW = [
    *BASE,
    "parallel",
    "step",
    "replay",
    "tape",
    "measure",
    "decide",
    "diagnosis",
    "check",
    "outputs",
    "guard",
    "standalone",
]
FLOW += ["hosts", "callbacks", "__init__", "command", "__main__"]


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in (ROOT / "gradguard").rglob("*.py")
}


def imports():
    """Each module's imports, also those inside functions and those for annotations alone."""
    for module, tree in MODULES.items():
        found = [a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names]
        found += [
            f"{node.module}.{a.name}" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for a in node.names
        ]
        yield module, found


def test_no_import_points_backwards():
    for module, found in imports():
        for name in (name for name in found if name.startswith("gradguard.")):
            assert FLOW.index(name.split(".")[1]) <= FLOW.index(module.split(".")[1]), f"{module} imports {name}"


def test_there_is_no_import_cycle():
    graph = {
        module: {part for name in found for part in (name, name.rpartition(".")[0])} for module, found in imports()
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_only_its_host_imports_lightning():
    users = {module for module, found in imports() if any(name.split(".")[0].endswith("lightning") for name in found)}
    assert users == {"gradguard.hosts.lightning._lightning"}


def callers_of(name):
    functions = [(m, f) for m, tree in MODULES.items() for f in ast.walk(tree) if isinstance(f, ast.FunctionDef)]
    calls = [(m, f, node) for m, f in functions for node in ast.walk(f) if isinstance(node, ast.Call)]
    return {f"{module}.{function.name}" for module, function, call in calls if ast.unparse(call.func) == name}


def test_one_place_decides_a_verdict_and_one_builds_a_report():
    assert callers_of("Judgement") == {"gradguard.decide.judge.judge"}
    assert callers_of("Report") == {"gradguard.decide.reporting.report_on"}
    keywords = [node.arg for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.keyword)]
    assert "verdict" not in keywords


def test_the_judge_reads_no_hint_and_no_replay():
    used = {
        name.split(".")[1]
        for m, found in imports()
        if m.endswith(("judge", "findings"))
        for name in found
        if "." in name
    }
    assert not used & {"step", "replay", "tape", "guard"}
    assert not any("hints" in name for module, found in imports() if module.endswith("judge") for name in found)


def test_each_threshold_says_why():
    body = MODULES["gradguard.constants"].body[1:]
    assert len([name for name in vars(constants) if name.isupper()]) == len(body) / 2
    assert all(isinstance(reason.value.value, str) for reason in body[1::2])

import ast
import graphlib

from tests.helpers import ROOT

BASE = [
    "constants",
    "_torch",
    "message",
    "report",
    "errors",
    "tensors",
    "progress",
    "arguments",
    "allow",
    "measurement",
]
FLOW = [*BASE, "step", "replay", "methods", "decide", "diagnosis", "check", "outputs", "guard", "standalone", "hosts"]
FLOW += ["callbacks", "__init__"]


def imports():
    """Each module's imports, also those inside functions. Those for annotations alone do not count."""
    for path in (ROOT / "gradguard").rglob("*.py"):
        tree = ast.parse(path.read_text())
        tree.body = [
            node for node in tree.body if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test))
        ]
        found = [a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names]
        found += [
            f"{node.module}.{a.name}" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for a in node.names
        ]
        yield ".".join(path.relative_to(ROOT).with_suffix("").parts), found


def test_no_import_points_backwards():
    for module, found in imports():
        for name in (name for name in found if name.startswith("gradguard.")):
            assert FLOW.index(name.split(".")[1]) <= FLOW.index(module.split(".")[1]), f"{module} imports {name}"


def test_there_is_no_import_cycle():
    graph = {
        module: {part for name in found for part in (name, name.rpartition(".")[0])} for module, found in imports()
    }
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_only_the_callbacks_import_lightning():
    users = {module for module, found in imports() if any(name.split(".")[0].endswith("lightning") for name in found)}
    assert users == {"gradguard.hosts.lightning._lightning"}

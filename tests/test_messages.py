import importlib
import re
from pathlib import Path

from torch import nn

from tests.helpers import Apply, Fault, Net, first_report

LIBRARY = """\
import torch


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
"""


def install(folder, files):
    record = "".join(f"{name},,\n" for name in files)
    files |= {
        "some_kernels-1.2.dist-info/METADATA": "Name: some-kernels\nVersion: 1.2\n",
        "some_kernels-1.2.dist-info/RECORD": record,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_culprit_in_a_library_is_named_from_its_package_with_its_version(monkeypatch):
    install(folder := Path("env/site-packages").resolve(), {"some_kernels/ops.py": LIBRARY})
    monkeypatch.syspath_prepend(folder)
    message = str(first_report(Net(Apply(importlib.import_module("some_kernels.ops").Twice.apply))))
    assert "middle, in Twice.backward (some_kernels/ops.py:" in message
    assert "That code is in some-kernels 1.2." in message


def test_the_users_own_code_is_no_library():
    assert "library" not in str(first_report(Net(1.5)))


def test_one_faulty_line_in_many_modules_is_one_row():
    report = first_report(Net(nn.Sequential(*(Fault(1.1) for _ in range(7)))))
    assert len(report.culprits) == 7
    assert re.findall(r"where +(?:middle\.\d,? ){3}and (\d) more, in", str(report)) == ["4"]


def test_one_cut_in_many_modules_is_one_row():
    report = first_report(Net(nn.Sequential(*(Apply(lambda x: x + x.detach() / 4) for _ in range(5)))))
    assert len(report.cuts) == 5
    assert re.findall(r"cut +(?:middle\.\d,? ){3}and (\d) more, in", str(report)) == ["2"]

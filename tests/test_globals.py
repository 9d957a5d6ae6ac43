"""What the step's code names outside its objects ends as without a guard, and the step is still checked."""

import contextlib
import sys
import threading
import types

import pytest
import torch

from gradguard import GradGuard, LoopGuard, is_checking
from gradguard.step import names, scopes
from gradguard.step.step import Start
from tests.helpers import FIRST, Apply, Net, Scale, batches, bits, first_report, fit

PRELUDE = """
import functools, io, queue, sys, threading, numpy as np, torch, state
from tests.helpers import Net

class Model(Net):
    def loss(self, batch):
        return super().loss(batch) * (1 + float(use(self)) % 3)

def step(batch):
    return Net.loss(model, batch) * (1 + float(use(model)) % 3)
"""
STATE = """
count, history = 0, []
def bump():
    global count
    count += 1
    return count
"""
SCRIPTS = {
    "a counter": "n = 0\ndef use(model):\n global n; n += 1; return n\nresult = lambda: n",
    "a global that the step defines": (
        "def use(model):\n global n; n = globals().get('n', 0) + 1; return n\nresult = lambda: n"
    ),
    "a running tensor": (
        "total = torch.zeros(())\ndef use(model):\n global total; total += model.last.bias.detach().sum(); return 0\n"
        "result = lambda: (total.item(), total.dtype)"
    ),
    "kept features": (
        "kept = {}\ndef use(model):\n kept['x'] = model.last.bias * 2; return 0\nresult = lambda: kept['x'].dtype"
    ),
    "a list in a comprehension": (
        "seen = []\ndef use(model):\n [seen.append(i) for i in range(2)]; return len(seen)\nresult = lambda: seen"
    ),
    "a long list": "seen = [0] * 5000\ndef use(model):\n seen.append(1); return 0\nresult = lambda: len(seen)",
    "a decorated helper": (
        "seen = []\n@torch.no_grad()\ndef note(): seen.append(0)\n"
        "def use(model):\n note(); return len(seen)\nresult = lambda: seen"
    ),
    "another object's method": (
        "seen = []\nclass Meter:\n def __call__(self): return self.size\n"
        " @property\n def size(self): seen.append(0); return len(seen)\n"
        "meter = Meter()\nuse = lambda model: meter()\nresult = lambda: seen"
    ),
    "a method whose name is computed": (
        "seen = []\nModel.on_a = lambda self: seen.append(0) or len(seen)\n"
        "use = lambda model: getattr(model, '_'.join(['on', 'a']))()\nresult = lambda: seen"
    ),
    "a constructor": (
        "class Node:\n made = 0\n def __init__(self): Node.made += 1\n"
        "use = lambda model: Node().made\nresult = lambda: Node.made"
    ),
    "a class's list": (
        "Model.seen = []\ndef use(model):\n model.seen.append(0); return len(model.seen)\nresult = lambda: Model.seen"
    ),
    "a new attribute of a class": (
        "def use(model):\n type(model).n = getattr(model, 'n', 0) + 1; return model.n\nresult = lambda: Model.n"
    ),
    "a custom function": (
        "calls = []\nclass Noted(torch.autograd.Function):\n"
        " @staticmethod\n def forward(ctx, x): calls.append(0); return x.clone()\n"
        "noted = Noted.apply\ndef use(model):\n noted(torch.ones(1)); return len(calls)\nresult = lambda: calls"
    ),
    "a module's attributes": (
        "def use(model):\n state.count += 1; state.history.append(0); return state.count + len(state.history)\n"
        "result = lambda: (state.count, state.history)"
    ),
    "a function that is imported late": (
        "def use(model):\n from state import bump; return bump()\nresult = lambda: sys.modules['state'].count"
    ),
    "a simulator": "world = np.random.default_rng(0)\nuse = lambda model: world.random()\nresult = world.random",
    "a generator": "numbers = (n for n in range(9))\nuse = lambda model: next(numbers)\nresult = numbers.__next__",
    "a file": "log = io.StringIO()\ndef use(model):\n print('x', file=log); return 0\nresult = log.getvalue",
}


@pytest.fixture
def load(monkeypatch):
    def load(name, source, file=None):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.__file__ = file or f"{name}.py"
        exec(compile(source, module.__file__, "exec"), vars(module))
        return module

    load("state", STATE)
    return load


def in_a_loop(script, options):
    optimizer = torch.optim.Adam(script.model.parameters())
    guard = options and LoopGuard(script.model, optimizer, **options)
    with guard or contextlib.nullcontext():
        for batch in batches(2):
            (guard.run(script.step, batch) if guard else script.step(batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return guard


def in_lightning(script, options):
    guard = options and GradGuard(**options)
    fit(script.model, *filter(None, [guard]), data=batches(2))
    return guard


def unharmed(load, source, host, factor=1.0, file=None):
    traces = []
    for options in (None, {"every_n_steps": 1, "on_failure": "warn", "evidence": False}):
        torch.manual_seed(0)
        load("state", STATE)
        script = load("script", PRELUDE + source, file)
        script.model = script.Model(factor)
        guard = host(script, options)
        traces.append(([bits(p) for p in script.model.parameters()], script.result()))
    assert traces[0] == traces[1]
    return guard.reports


@pytest.mark.parametrize("host", [in_a_loop, in_lightning])
@pytest.mark.parametrize("name", SCRIPTS)
def test_it_is_checked_and_ends_as_without_a_guard(load, name, host):
    assert [report.verdict for report in unharmed(load, SCRIPTS[name], host)] == ["pass"] * 2


@pytest.mark.parametrize("host", [in_a_loop, in_lightning])
def test_a_fault_is_caught_in_a_step_whose_loss_depends_on_a_global(load, host):
    assert [set(report.broken) for report in unharmed(load, SCRIPTS["a counter"], host, 1.01)] == [FIRST] * 2


def test_a_project_that_is_installed_is_still_the_users(load):
    assert all(unharmed(load, SCRIPTS["a counter"], in_a_loop, file="/opt/site-packages/script.py"))


WATCHED = """
seen, inbox, done = [], queue.SimpleQueue(), threading.Event()
def watch():
    for item in range(9):
        inbox.put(item)
    done.wait()
    return len(seen)
(thread := threading.Thread(target=watch, daemon=True)).start()
def result():
    done.set()
    thread.join()
    return seen, inbox.qsize()
"""


WAYS_TO_A_SHARED_GLOBAL = {
    "a method": "def use(model):\n seen.append(0); return len(seen)",
    "a static method": (
        "class Log:\n @staticmethod\n def note(): seen.append(0); return len(seen)\nuse = lambda model: Log.note()"
    ),
    "a property": "Model.size = property(lambda self: seen.append(0) or len(seen))\nuse = lambda model: model.size",
    "another module": "state.note = lambda: seen.append(0) or len(seen)\nuse = lambda model: state.note()",
    "an assignment": "def use(model):\n global seen; seen = [*seen, 0]; return len(seen)",
}


@pytest.mark.parametrize("host", [in_a_loop, in_lightning])
@pytest.mark.parametrize("way", WAYS_TO_A_SHARED_GLOBAL)
def test_a_list_that_another_thread_names_gets_one_entry_a_step(load, way, host):
    reports = unharmed(load, WATCHED + WAYS_TO_A_SHARED_GLOBAL[way], host)
    assert {report.verdict for report in reports} == {"pass"}


def test_another_thread_that_calls_a_method_during_a_replay_writes_the_real_global(load):
    script = load(
        "script",
        "seen = []\nclass Log:\n def note(self, who): seen.append(who)\ndef step(): Log().note('step')\n"
        "def work(turn, done): turn.wait(); Log().note('thread'); done.set()",
    )
    turn, done, note = threading.Event(), threading.Event(), script.Log.note
    threading.Thread(target=script.work, args=(turn, done)).start()
    start = Start(Net(), others={"step": script.step})
    script.step()
    with start.rewinding([]) as rewinder:
        rewinder.rewind()
        rewinder.view.see(script.step)()
        turn.set()
        assert done.wait(60)
    assert (script.seen, script.Log.note) == (["step", "thread"], note)


@pytest.mark.parametrize("host", [in_a_loop, in_lightning])
def test_no_replay_takes_from_a_queue_that_another_thread_fills(load, host):
    reports = unharmed(load, WATCHED + "use = lambda model: inbox.get(timeout=9)", host)
    assert "script.inbox" in reports[0].reason


def test_a_replay_does_not_wait_for_the_answer_to_a_request_that_it_has_dropped(load, monkeypatch):
    monkeypatch.setattr("gradguard.step.proxies.PATIENCE", 0.1)
    served = (
        "requests, answered = queue.Queue(), []\n"
        "def serve():\n while done := requests.get(): answered.append(0); done.set()\n"
        "(thread := threading.Thread(target=serve, daemon=True)).start()\n"
        "def use(model):\n requests.put(done := threading.Event()); return done.wait()\n"
        "def result():\n requests.put(None); thread.join(); return answered"
    )
    wait = threading.Condition.wait
    assert "script.requests" in unharmed(load, served, in_lightning)[0].reason
    assert threading.Condition.wait is wait


def test_another_threads_count_in_a_global_loses_nothing(load):
    script = load("script", "count = 0\ndef step():\n global count; count += 1")
    turn, done = threading.Event(), threading.Event()
    exec("def work(turn, done):\n global count; turn.wait(); count += 10; done.set()", vars(script))
    threading.Thread(target=script.work, args=(turn, done)).start()
    start = Start(Net(), others={"step": script.step})
    script.step()
    with start.rewinding([]) as rewinder:
        rewinder.rewind()
        rewinder.view.see(script.step)()
        turn.set()
        assert done.wait(60)
    assert script.count == 11


def test_neither_a_librarys_globals_nor_unnamed_ones_are_looked_at(load):
    library = load("library", "registry = [[]]\ndef call(): return registry", "/opt/site-packages/library.py")
    script = load("script", "import library\nnamed, data = [], [[]]\ndef step(): library.call().data, named")
    found = Start(Net(), others={"step": script.step}).reach.objects
    assert [id(value) in found for value in (script.named, script.data, library.registry)] == [True, False, False]
    assert not any(names.is_users(vars(module)) for module in (torch.nn, sys, threading, pytest))


def test_a_checkout_of_a_large_library_is_read_only_so_far(load):
    chain = "".join(f"def f{n}(): f{n + 1}()\n" for n in range(3 * scopes.MOST_FUNCTIONS))
    script = load("script", chain + "near = []\ndef step(): f0(), near")
    start = Start(Net(), others={"step": script.step})
    assert len(start.scopes.functions) == scopes.MOST_FUNCTIONS and id(script.near) in start.reach.objects


def test_data_that_only_another_method_names_is_not_walked(load):
    script = load("script", PRELUDE + "data = [[[0] for _ in range(300)] for _ in range(300)]")
    exec("Model.train_dataloader = lambda self: data", vars(script))
    assert len(Start(script.Model()).reach.objects) < 2 * scopes.OBJECTS_ON_A_GUESS


@pytest.mark.parametrize("asks", [False, True])
def test_the_closure_of_a_backward_is_rewound_unless_it_asks_is_checking(asks):
    seen = []

    class Unaware(Scale):
        @staticmethod
        def backward(ctx, grad):
            seen.append(False)
            return grad, None

    class Aware(Scale):
        @staticmethod
        def backward(ctx, grad):
            seen.append(is_checking())
            return grad, None

    function = Aware if asks else Unaware
    assert first_report(Net(Apply(lambda x: function.apply(x, 1.0))), trainer={"precision": "bf16-mixed"})
    assert seen.count(False) == 1 and (True in seen) == asks

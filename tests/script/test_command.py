"""Each test starts interpreters."""

import json
import signal
from pathlib import Path

import pytest

from tests.script.running import launch, line_of

pytestmark = pytest.mark.slow

SETUP = """
model = mlp(8, 1, Fused())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def train(steps):
    for _ in range(steps):
        update(optimizer, model(torch.randn(16, 8)).square().mean())
"""


def outcome(done):
    return done.returncode, done.stdout


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "reports.json"}


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"], ["folder"]], ids=" ".join)
def test_a_script_finds_itself_as_under_python(start, monkeypatch):
    monkeypatch.setattr("tests.script.running.HEAD", "")
    script = """
import os, sys
print(sys.argv, sys.orig_argv[1:], sys.path[0], sorted(globals()), __file__, __package__, type(__loader__))
print("torch" in sys.modules, "numpy" in sys.modules, vars(sys.modules["__main__"]) is globals(), sorted(os.environ))
sys.exit("stopped")
"""
    Path("folder").mkdir(), Path("folder/__main__.py").write_text(script)
    arguments = [*start, "--json", "mine", "--", "-m", "--help", ""]
    plain, guarded = (launch(script, *command, arguments=arguments)[0] for command in ([], ["run"]))
    assert (*outcome(guarded), guarded.stderr) == (*outcome(plain), "stopped\n")


ENDINGS = {
    "an error in a function": "F.mse_loss(model(torch.randn(4, 8)).expand(4, 2), torch.ones(4, 3, 2)[..., 0])",
    "an error in backward": "(loss := model(torch.ones(8))).backward(), loss.backward()",
    "ctrl-c in a module": "model.register_forward_hook(lambda *_: signal.default_int_handler(2, None)), train(1)",
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_traceback_and_its_status_are_pythons(name):
    script = f"{SETUP}import signal, warnings\nwarnings.simplefilter('ignore')\ntrain(1)\n{ENDINGS[name]}"
    (plain, _), (guarded, reports) = launch(script), launch(script, "run")
    assert plain.returncode == guarded.returncode == (-signal.SIGINT if "ctrl-c" in name else 1)
    assert guarded.stderr[guarded.stderr.index("Traceback") :] == plain.stderr
    assert reports[0]["verdict"] == "pass"


WORKERS = """
import logging, warnings
logging.basicConfig(stream=sys.stdout, level=logging.INFO), warnings.simplefilter("error", UserWarning)
class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return torch.randn(8) + np.random.rand()
if __name__ == "__main__":
    model = mlp(8, 1, Fused())
    optimizer = torch.optim.Adam(model.parameters())
    for start in ("fork", "spawn"):
        for x in torch.utils.data.DataLoader(Noise(), 4, shuffle=True, num_workers=1, multiprocessing_context=start):
            out = model(x)
            update(optimizer, (out * out.detach()).mean())
    torch.save(model, "model.pt")
    show(model)
"""


def test_workers_logs_and_files_are_untouched():
    plain, before = launch(WORKERS)[0], files()
    guarded, reports = launch(WORKERS, "run")
    assert (outcome(guarded), files()) == (outcome(plain), before)
    assert reports[0]["cuts"][0]["location"].endswith(cut := line_of("out.detach()"))
    assert f"If it is deliberate: --allow {cut}" in guarded.stderr


RANKS = """
import torch.distributed as dist
def train(rank, address):
    stdout = os.dup(1)
    os.dup2(2, 1)  # where gloo greets each new group in PyTorch 2.8
    dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(mlp(8, 1, Fused()))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        update(optimizer, model(torch.randn(16, 8)).square().mean())
    if rank == 0:
        os.dup2(stdout, 1)
        show(model)
    dist.destroy_process_group()
if __name__ == "__main__" and "RANK" in os.environ:
    train(int(os.environ["RANK"]), "env://")
elif __name__ == "__main__":
    torch.multiprocessing.spawn(train, [f"file://{os.getcwd()}/store-{os.getpid()}"], 2)
    print("finished")
"""
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    "2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
]


def test_ranks_are_guarded_under_spawn_and_torchrun():
    plain = launch(RANKS)[0]
    guarded, reports = launch(RANKS, "run")
    assert outcome(guarded) == outcome(plain), guarded.stderr
    assert [(report["step"], report["verdict"]) for report in reports] == [(0, "pass"), (3, "pass"), (15, "pass")]
    failed, reports = launch(RANKS, "run", factor=1.05, through=TORCHRUN)
    assert failed.returncode and not failed.stdout
    assert reports[-1]["culprits"][0]["module"] == "2"


def test_a_preflight_ends_with_the_processes_that_train():
    done, reports = launch(RANKS, "check")
    assert (outcome(done), len(reports)) == ((0, ""), 3), done.stderr


LIGHTNING = """
import pytorch_lightning as pl
class Task(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(8, 4, Fused())
    def training_step(self, x, index):
        self.log("loss", loss := self.net(x).square().mean())
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
options = dict(max_epochs=1, accelerator="cpu", enable_progress_bar=False, log_every_n_steps=1)
trainer = pl.Trainer(devices=int(os.environ.get("DEVICES", 1)), logger=pl.loggers.CSVLogger("logs"), **options)
trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.randn(32, 8), 4))
if trainer.is_global_zero:
    show(task)
"""


def test_lightnings_logs_and_checkpoints_have_no_trace_of_the_guard():
    plain, before = launch(LIGHTNING)[0], files()
    for path in before:
        path.unlink()
    for folder in sorted(Path("logs").rglob("*"), reverse=True):
        folder.rmdir()
    guarded, reports = launch(LIGHTNING, "run")
    assert (outcome(guarded), files()) == (outcome(plain), before)
    assert [report["verdict"] for report in reports] == ["pass", "pass"]


def test_the_ranks_that_lightning_starts_are_guarded(monkeypatch):
    monkeypatch.setenv("DEVICES", "2")
    done, reports = launch(LIGHTNING, "run")
    assert done.returncode == 0 and [report["verdict"] for report in reports] == ["pass", "pass"], done.stderr


SAVES = {
    "each step": "for _ in range(99):\n    train(2)\n    torch.save(model.state_dict(), 'last.pt')",
    "a bare except": "while True:\n    try:\n        train(1)\n    except:\n        pass",
    "finally": "try:\n    train(99)\nfinally:\n    torch.save(model, open('last.pt', 'wb'))",
}


@pytest.mark.parametrize("name", SAVES)
def test_a_preflight_overwrites_no_checkpoint(name):
    Path("last.pt").write_bytes(b"a week's work")
    done, _ = launch(SETUP + SAVES[name], "check")
    assert (done.returncode, Path("last.pt").read_bytes()) == (0, b"a week's work"), done.stderr
    loss, verdict, _, *coverage = done.stderr.splitlines()[-1].split()[:7]
    assert (loss, verdict, coverage) == (line_of("loss.backward()"), "pass", ["4", "of", "4", "tensors"])


def test_a_preflight_does_not_clear_a_folder_of_checkpoints(monkeypatch):
    monkeypatch.setattr("tests.script.running.HEAD", "")
    Path("out").mkdir(), Path("out/last.pt").touch(), Path("log.csv").touch()
    done, _ = launch("import shutil\nopen('log.csv', 'w'), print('opened'), shutil.rmtree('out')", "check")
    assert outcome(done) == (3, "opened\n") and Path("out/last.pt").exists() and "last.pt" in done.stderr


def test_a_preflight_gives_a_log_back_leaves_no_finished_run_and_lists_problems():
    Path("log.csv").write_text("a week's rows")
    script = (
        "log = open('log.csv', 'w'); log.write('header')\noptimizer.zero_grad = lambda: None\n"
        "try:\n    train(99)\nfinally:\n    Path('DONE').write_text('yes')"
    )
    done, _ = launch(f"from pathlib import Path\n{SETUP}{script}", "check")
    assert (done.returncode, Path("log.csv").read_text(), Path("DONE").exists()) == (0, "a week's rows", False)
    assert "stale. --problems fail" in done.stderr.splitlines()[-1]


def test_a_preflight_fails_with_the_culprit_and_writes_the_dashboard():
    done, _ = launch(SETUP + "train(99)", "check", "--log-dir", "logs", factor=1.05)
    assert done.returncode == 1 and "2, in Skew.backward" in done.stderr and "--allow Skew\n" in done.stderr
    assert json.loads(Path("logs/_gradguard/step-0/report.json").read_text())["report"]["verdict"] == "fail"
    assert list(Path("logs").glob("events.*"))


def test_a_glob_that_matches_nothing_in_the_script_is_a_usage_error():
    done, _ = launch(SETUP + "train(9)\nshow(model)", "run", "--include", "encoder.*")
    assert outcome(done) == (2, "") and "--include: 'encoder.*' matches no parameter" in done.stderr


def test_help_imports_no_pytorch():
    done, _ = launch("", through=["-X", "importtime", "-m", "gradguard", "check", "--help"], arguments=())
    assert "--every-n-steps" in done.stdout and " torch" not in done.stderr

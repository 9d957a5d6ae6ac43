"""Libraries that own their training loop, under ``gradguard run``: plain, guarded, and guarded with a 5% fault.

python -m benchmarks.libraries.unedited [library ...]

The exit status is 1 if a guarded run is stopped or changed.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from benchmarks.measure import header, row

HEAD = """
import hashlib, os, random
import numpy as np
import torch
from torch import nn

class Skew(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * float(os.environ["FACTOR"])

def forward(self, x, plain=nn.Linear.forward, first=[]):
    first += [(self.in_features, self.out_features)] if not first and self.weight.requires_grad else []
    return Skew.apply(plain(self, x)) if [(self.in_features, self.out_features)] == first else plain(self, x)

def show(tensors):
    print("weights", hashlib.sha1(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest(), torch.rand(1))

nn.Linear.forward = forward
torch.manual_seed(0), random.seed(0), np.random.seed(0)
x = np.random.randn(128, 6).astype(np.float32)
y = (x[:, 0] > 0).astype(np.int64)
net = lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
"""
"""The fault is planted in the first linear layer to run, and in those of its shape."""

SCRIPTS = {
    "stable-baselines3": """
from stable_baselines3 import SAC
agent = SAC("MlpPolicy", "Pendulum-v1", learning_starts=32, batch_size=32, seed=0, policy_kwargs={"net_arch": [16]})
agent.learn(52)
show(agent.policy.parameters())
""",
    "skorch": """
from skorch import NeuralNetClassifier
learner = NeuralNetClassifier(net(), criterion=nn.CrossEntropyLoss, max_epochs=3, batch_size=16, verbose=0).fit(x, y)
show(learner.module_.parameters())
""",
    "pytorch-ignite": """
from ignite.engine import create_supervised_trainer
model, data = net(), torch.utils.data.DataLoader(list(zip(x, y)), 16, shuffle=True)
create_supervised_trainer(model, torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss()).run(data, max_epochs=3)
show(model.parameters())
""",
    "poutyne": """
from poutyne import Model
model = Model(net(), "adam", "cross_entropy", batch_metrics=["accuracy"])
model.fit(x, y, validation_data=(x, y), epochs=3, batch_size=16, verbose=False)
show(model.network.parameters())
""",
    "pytorch-tabnet": """
from pytorch_tabnet.tab_model import TabNetClassifier
classifier = TabNetClassifier(verbose=0)
classifier.fit(x, y, max_epochs=5, batch_size=32, virtual_batch_size=16)
show(classifier.network.parameters())
""",
    "pyod": """
from pyod.models.vae import VAE
detector = VAE(epoch_num=5, batch_size=32, encoder_neuron_list=[16, 8], decoder_neuron_list=[8, 16], verbose=0).fit(x)
show(detector.model.parameters())
""",
    "pyro-ppl": """
import pyro, pyro.distributions as dist
encoder, decoder, data = nn.Linear(6, 4), nn.Linear(2, 6), torch.from_numpy(x)
def model():
    pyro.module("decoder", decoder)
    with pyro.plate("data", len(data)):
        code = pyro.sample("code", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("x", dist.Normal(decoder(code), pyro.param("noise", torch.zeros(())).exp()).to_event(1), obs=data)
def guide():
    mean, spread = pyro.module("encoder", encoder)(data).chunk(2, 1)
    with pyro.plate("data", len(data)):
        pyro.sample("code", dist.Normal(mean, spread.exp()).to_event(1))
inference = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
print([inference.step() for _ in range(20)])
show([*encoder.parameters(), *decoder.parameters()])
""",
    "keras": """
os.environ["KERAS_BACKEND"] = "torch"
import keras
keras.utils.set_random_seed(0)
layers = [keras.layers.Dense(16, "relu"), keras.layers.Lambda(Skew.apply, output_shape=(16,))]
model = keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dropout(0.1), keras.layers.Dense(2, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=16, epochs=3, verbose=0)
show(model.parameters())
""",
    "deepxde": """
os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde
dde.config.set_random_seed(0)
line = dde.geometry.Interval(-1, 1)
ends = dde.icbc.DirichletBC(line, lambda x: 0, lambda x, on_boundary: on_boundary)
data = dde.data.PDE(line, lambda x, y: -dde.grad.hessian(y, x) - torch.sin(np.pi * x), ends, 16, 2)
model = dde.Model(data, dde.nn.FNN([1, 16, 16, 1], "tanh", "Glorot uniform"))
model.compile("adam", lr=0.001, verbose=0)
model.train(iterations=20, verbose=0)
show(model.net.parameters())
""",
    "neuralforecast": """
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import NBEATS
rows = pd.DataFrame({"unique_id": 1, "ds": pd.date_range("2020", periods=128), "y": x[:, 0]})
model = NBEATS(4, 8, mlp_units=[[16, 16]] * 3, max_steps=20, enable_progress_bar=False, enable_model_summary=False)
(forecast := NeuralForecast([model], "D")).fit(rows)
show(forecast.models[0].parameters())
""",
    "trl": """
import runpy
runpy.run_module("trl.scripts.sft", run_name="__main__", alter_sys=True)
""",
}

TINY_MODEL = """
import json, torch, transformers
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained("tiny")
tokenizer.save_pretrained("tiny")
rows = (json.dumps({"text": f"{n} and {n} make {2 * n}, said the teacher."}) for n in range(16))
__import__("os").mkdir("data"), open("data/train.jsonl", "w").write("\\n".join(rows))
"""
SFT = "--model_name_or_path tiny --dataset_name data --output_dir out --use_cpu --bf16 false --max_steps 5"
SFT += " --per_device_train_batch_size 2 --report_to none --disable_tqdm true"


def launch(folder: Path, library: str, *command: str, factor: float = 1.0) -> tuple[object, list[dict]]:
    """Gives the status with the weights, and the reports. TRL's command line runs as it is, but for the fault."""
    (folder / "train.py").write_text(HEAD + SCRIPTS[library])
    script = ["train.py"]
    if library == "trl":
        script = [*(["-m", "trl.scripts.sft"] if factor == 1 else script), *SFT.split()]
    guard = ["-m", "gradguard", *command, "--json", "reports.json"] if command else []
    environment = os.environ | {"FACTOR": str(factor), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *guard, *script], cwd=folder, env=environment, capture_output=True)
    said = (line for line in done.stderr.decode().splitlines() if "GradGuardWarning" in line)
    print(*said, done.stderr.decode()[-2000:] * (done.returncode != 0 and factor == 1), sep="\n", file=sys.stderr)
    weights = (folder / "out/model.safetensors").read_bytes() if library == "trl" else done.stdout
    return (done.returncode, weights), json.loads((folder / "reports.json").read_text())["reports"] if command else []


def measure(library: str) -> tuple[bool, bool, bool]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if library == "trl":
            subprocess.run([sys.executable, "-c", TINY_MODEL], cwd=folder, check=True, capture_output=True)
        (plain, _), (guarded, reports) = launch(folder, library), launch(folder, library, "run")
        faulty = launch(folder, library, "run", factor=1.05)[1]
    verdicts = Counter(report["verdict"] for report in reports)
    culprits = [site for report in faulty for site in report["culprits"]]
    is_named = {site["operation"] for site in culprits} == {"Skew.backward"}
    remarks = {problem["kind"] for report in reports for problem in report["problems"]}
    remarks |= {"cut" for report in reports if report["cuts"]}
    row(
        f"{library} {version(library)}",
        ", ".join([*(f"{count} {verdict}" for verdict, count in verdicts.items()), *sorted(remarks)]),
        "yes" if plain == guarded else "NO",
        f"`{culprits[0]['module'] or 'the model'}`" if is_named else "NO",
    )
    return plain == guarded and plain[0] == 0, verdicts["pass"] > verdicts.total() / 2, is_named


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SCRIPTS):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(SCRIPTS)}")
    header("Library", "Checks", "Unchanged", "Fault named in")
    harmless, verdicts, named = map(
        sum, zip(*(results := [measure(each) for each in sys.argv[1:] or SCRIPTS]), strict=True)
    )
    print(f"\n{harmless} of {len(results)} runs left alone. A verdict in {verdicts}, and the fault named in {named}.")
    sys.exit(harmless < len(results))

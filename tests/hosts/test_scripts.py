"""Scripts that use Accelerate and Hugging Face's ``Trainer``, with no guard of their own."""

import pytest

from tests.script.running import execute, watched

SCRIPTS = {
    "Accelerate": """
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp(4, 1, Fused())
data = torch.utils.data.DataLoader(torch.randn(64, 4), 8, shuffle=True)
model, optimizer, data = accelerator.prepare(model, torch.optim.Adam(model.parameters()), data)
for x in data:
    with accelerator.accumulate(model):
        accelerator.backward(model(x).square().mean())
        optimizer.step(), optimizer.zero_grad()
show(model)
""",
    "Trainer": """
import transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=8))
model.transformer.h[0].mlp.act = nn.Sequential(nn.GELU(), Fused())
rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (8, 6))]
arguments = hf.TrainingArguments("out", use_cpu=True, max_steps=4, logging_steps=1, save_steps=2, report_to=[])
trainer = hf.Trainer(model, arguments, train_dataset=rows)
trainer.remove_callback(hf.ProgressCallback)
trainer.train()
print(open("out/checkpoint-2/trainer_state.json").read(), len(trainer.callback_handler.callbacks))
show(model)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_is_unchanged_and_its_fault_is_named(name):
    plain, guard = execute(SCRIPTS[name]), watched(SCRIPTS[name])
    assert guard.printed == plain and len(guard.reports) == 2 and all(guard.reports)
    assert watched(SCRIPTS[name], 1.05).reports[0].culprit.operation == "Skew.backward"

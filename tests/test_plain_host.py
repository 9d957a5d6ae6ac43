"""The guard needs no Lightning: a plain loop sends it the same events."""

import subprocess
import sys

from tests.helpers import ROOT

SCRIPT = """
import sys
import torch
from gradguard import BrokenGradientError
from gradguard.guard.guard import Guard
from gradguard.guard.host import Host


class Loop(Host, Guard):
    def __init__(self, factor):
        Guard.__init__(self, every_n_steps=1)
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.device = torch.device("cpu")
        self.model[0].weight.register_hook(lambda grad: factor * grad)
        self.optimizer, self.steps = torch.optim.SGD(self.model.parameters(), 0.1), 0

    def optimizers(self):
        return [self.optimizer]

    def step_number(self):
        return self.steps

    def run_again(self, arguments, backward, see):
        self.optimizer.param_groups[0]["lr"] = None  # the next update fails unless this is undone
        return see(self.model)(*see(arguments)).sin().mean()

    def train(self):
        run = self._begin(self, resumed=False)
        for self.steps, x in enumerate(torch.randn(3, 8, 4)):
            run.batch_begins(self.steps)
            run.step_begins((x,))
            run.step_ends(loss := self.model(x).sin().mean())
            run.backward_begins(loss, loss)
            loss.backward()
            run.backward_ends()
            run.update_begins(self.optimizer)
            self.optimizer.step()
            self.optimizer.zero_grad()
            run.batch_ends()
        run.run_ends(finished=True)
        return [report.verdict for report in self.reports], int(self.model[1].num_batches_tracked)


print(*Loop(1.0).train())
try:
    Loop(2.0).train()
except BrokenGradientError as error:
    print(list(error.report.broken), bool(error.report.evidence))
print([name for name in sys.modules if "lightning" in name])
"""


def test_a_plain_loop_is_guarded_and_imports_no_lightning():
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})" + SCRIPT],
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["['pass', 'pass', 'pass'] 3", "['0.weight'] True", "[]"], done.stderr

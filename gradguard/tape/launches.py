"""The calls that launch an opaque kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradguard.tape.differences import Step
from gradguard.tape.launcher import Launcher
from gradguard.tape.long_steps import by_long_steps
from gradguard.tape.operators import Arguments, Results
from gradguard.tape.tape import Call
from gradguard.tensors import is_freed


def run_launch(call: Call, launcher: Launcher, tensors: Sequence[Tensor | None]) -> Results:
    """A forward gives its outputs, then its operands as it has left them. A backward gives their gradients."""
    count = len(launcher.kernel.operands)
    operands: list[Tensor] = [tensors[place] for place in launcher.places]  # type: ignore[misc]
    if call.op.is_backward:
        found = dict(zip(launcher.places, launcher.gradients(operands, tensors[count:]), strict=True))
        return [
            torch.zeros_like(tensors[place]) if view and found.get(place) is None else found.get(place)  # type: ignore[arg-type]
            for place, view in enumerate(call.results)
        ]
    with torch.enable_grad():  # a kernel may take another course without gradients
        given = [
            t.requires_grad_(wanted).clone()
            for t, wanted in zip(launcher.narrow(operands), launcher.wanted, strict=True)
        ]
        outputs, left = launcher.launch(given)
    results: Results = [out.detach() for out in outputs]
    for view, before, after in zip(call.results[len(outputs) :], tensors, left, strict=False):
        assert before is not None
        # What it has not overwritten keeps its further digits.
        after = before if is_freed(after) else after
        results.append(view and torch.where(after.detach() == before.to(after.dtype), before, after.detach()))
    return results


def launch_differences(
    call: Call, launcher: Launcher, tensors: Sequence[Tensor | None], known: dict[int, Tensor], step: Step
) -> Results:
    def run(arguments: Arguments) -> Results:
        return run_launch(call, launcher, arguments[0])

    return by_long_steps(run, (tuple(tensors), {}), known, step.stride, launcher.epsilon, is_doubted=step.is_doubted)

"""Find the operation that first turned a finite gradient into NaN or infinity."""

from collections.abc import Collection, Iterable
from functools import partial
from math import isfinite

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.decide.judge import Policy, judge
from gradguard.decide.reporting import Diagnosis, report_on
from gradguard.diagnosis.culprits import Blame
from gradguard.errors import Abort
from gradguard.measurement import Sample, malformed
from gradguard.progress import log
from gradguard.replay.device_memory import giving_memory_back
from gradguard.replay.plan import Plan
from gradguard.replay.replay import Replay, replaying
from gradguard.report import Report, Workings
from gradguard.step.capture import Gradients
from gradguard.step.step import Step
from gradguard.tape.evaluate import Evaluation, Pass, evaluate
from gradguard.tape.launcher import KernelFacts
from gradguard.tape.record import record
from gradguard.tape.schedule import Tap, program_of
from gradguard.tape.tape import Call, Edge, Flow
from gradguard.tensors import real_entries

SHORT = 1 << 14


def is_finite(tensor: Tensor) -> bool:
    return bool(real_entries(tensor).isfinite().all())


def may_be_nonfinite(gradients: Iterable[Tensor | None]) -> Tensor:
    """A flag on the gradients' device, from one read of each. An overflow raises it too. This runs on every step."""
    values = [_torch.local_values(gradient) for gradient in gradients if gradient is not None]
    on_host = [value for value in values if value.is_cpu]
    # Biases and scales are half of all tensors, and calling costs more than reading them.
    vectors = [value for value in on_host if value.dim() == 1 and value.numel() <= SHORT]
    joined = {id(vector) for vector in vectors}
    total = sum(value.sum().item() for value in on_host if id(value) not in joined)
    total += torch.cat(vectors).sum().item() if vectors else 0.0
    if len(on_host) == len(values) or not isfinite(abs(total)):
        return torch.tensor(not isfinite(abs(total)), device="cpu")
    norms = _torch.each_norm([value for value in values if not value.is_cpu])
    return ~torch.stack([norm.to(norms[0].device) for norm in norms]).isfinite().all()


def nonfinite_names(gradients: Gradients) -> list[str]:
    if not may_be_nonfinite(gradients.values()):
        return []
    return [name for name, g in gradients.items() if g is not None and not is_finite(_torch.local_values(g))]


def nonfinite_loss(loss: float) -> str:
    return f"the loss is not finite ({loss}), which is a fault of the forward pass or the data, and not of a gradient."


def check_nonfinite(step: Step | None, names: Collection[str], scale: float, total: int) -> Report:
    """The report on a finite loss whose gradient is not finite in ``names``."""
    if step is not None:
        with giving_memory_back(step.start.devices):
            try:
                with replaying(step, step.parameters, scale, 0) as replay:
                    return nonfinite_report(replay, names, total)
            except (Exception, Abort):
                log.debug("the search for a non-finite value ended early", exc_info=True)
    return nonfinite_report(None, names, total)


def nonfinite_report(replay: Replay | None, names: Collection[str], total: int) -> Report:
    blame = _first_to_spoil(replay, names) if replay else Blame()
    workings = Workings(sampled=total, headline="backprop gives a gradient that is not finite", measured=False)
    symptom = "NaN or infinity, though the loss is finite"
    return _failure(names, Diagnosis(symptom, list(blame.culprits), blame.candidates, workings=workings))


def nonfinite_failure(headline: str, symptom: str, names: Collection[str], total: int) -> Report:
    """Where no backward operation is to blame, or none can be found any more."""
    workings = Workings(sampled=total, headline=headline, measured=False, locates=False)
    return _failure(names, Diagnosis(symptom, workings=workings))


def _failure(names: Collection[str], diagnosis: Diagnosis) -> Report:
    return report_on(judge(Sample(tuple(names)), [malformed(names)], Policy()), diagnosis)


def _first_to_spoil(replay: Replay, names: Collection[str]) -> Blame:
    """Follow bad values upstream from the parameters, so that those which a mask stops are not blamed."""
    tape, blame, spoilt = record(replay, Plan(backward=True))[0], Blame(), list[Flow]()

    def look(flow: Flow, evaluation: Evaluation) -> None:
        spoilt.extend([] if is_finite(evaluation.value(flow.gradient)) else [flow])

    flows = (step for step in tape.steps if isinstance(step, Call | Flow))
    steps = [step if isinstance(step, Call) else Tap(partial(look, step), [step.gradient]) for step in flows]
    evaluate(replay, tape, program_of(steps, is_shifted=False, is_frugal=False), Pass(), KernelFacts())
    senders: dict[Edge, list[int]] = {}
    arrivals: dict[object, list[Edge]] = {}
    for flow in spoilt:
        if flow.sender is None:
            arrivals.setdefault(flow.edge[0], []).append(flow.edge)
        else:
            senders.setdefault(flow.edge, []).append(flow.sender)
    pending: list[Edge] = list(names)
    seen: set[int] = set()
    while pending:
        edge = pending.pop()
        if edge not in senders and edge in tape.hooks:
            blame.add(tape.hooks[edge])
        for number in (number for number in senders.get(edge, []) if number not in seen and number in tape.nodes):
            seen.add(number)
            pending += arrivals.get(number, [])
            if number not in arrivals and (site := tape.nodes[number].site):
                blame.add([site])
    return blame

"""Hooks on parameters. The real backward shows the gradient on both sides of them, so no replay is needed."""

from gradguard import _torch
from gradguard.diagnosis.culprits import Blame
from gradguard.diagnosis.nonfinite import is_finite
from gradguard.probes.gaps import Gap, exact_gaps
from gradguard.replay.sites import definition
from gradguard.report import Site
from gradguard.step.peers import Peers
from gradguard.verdict.case import Case
from gradguard.verdict.standards import TOLERANCE


def blame_parameter_hooks(case: Case, blame: Blame) -> dict[str, Gap]:
    """The parameters whose hooks change their gradient without leave."""
    hooked = {
        name: g
        for name, g in case.backprop.hooked.items()
        if name in case.backprop.gradients and (g is None or is_finite(g))
    }
    broken = {}
    for name, gap in exact_gaps(hooked, case.backprop.gradients, Peers()).items():
        hooks = _torch.tensor_hooks(case.replay.step.parameters[name]).values()
        sites = [Site(name.rpartition(".")[0], "a hook on a parameter", definition(hook)) for hook in hooks]
        if gap.size > TOLERANCE * gap.true and not any(map(case.excuses, sites)):
            broken[name] = gap
            blame.add(sites, could_be_meant=True)
    return broken

"""The fast path: compare the real gradient directly with float64 differences along a direction or two."""

from dataclasses import replace

import torch

from gradguard.errors import Inconclusive
from gradguard.probes.gauges import LossGauge
from gradguard.replay.plan import Plan
from gradguard.replay.replay import ReplayError
from gradguard.report import Site
from gradguard.tensors import widest_dtype
from gradguard.verdict.agreement import agreement
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.standards import TARGET
from gradguard.verdict.survey import NEAR_MISS, survey


def screen(case: Case) -> Findings | None:
    """A pass, or None if the question needs an audit."""
    replay = case.replay
    wide = widest_dtype(replay.step.device) == torch.float64
    if not wide or case.memory.has_surrogates or case.is_coarse:
        return None
    profile = case.profile
    needed, draws = frozenset[Site](), replay.seeds.getstate()
    try:
        for held in dict.fromkeys((case.known_cuts, case.all_cuts)):
            replay.seeds.setstate(draws)  # along the same directions, only the cuts can make the difference
            gauge = LossGauge(
                replay,
                Plan(torch.float64, grad=False, resident=False, shortcuts=not replay.recording.has_backward, held=held),
            )
            result = survey(gauge, profile, quick=True, null=case.memory.still_null(profile))
            if result.objection is None:
                return replace(agreement(gauge, profile, result), needed_cuts=needed)
            if case.near_miss is None and result.objection is result.first and result.first.misfit <= NEAR_MISS:
                case.near_miss = held
            if gauge.exact and result.objection is result.first and TARGET < result.first.misfit < 1e30:
                needed = case.all_cuts - held
    except ReplayError as error:
        if replay.peers.any(error.out_of_memory):
            raise
    except Inconclusive:
        pass
    return None

"""The judge, on tables of numbers. Each tensor's gradient has length one, unless a row says otherwise."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch

from gradguard.decide.judge import Policy, Status, judge
from gradguard.errors import Trouble
from gradguard.measurement import (
    FINE,
    Gap,
    Link,
    Measurement,
    Obstacle,
    Probe,
    Question,
    Reference,
    Sample,
    Standard,
    Weight,
    malformed,
)
from gradguard.report import Site

TRUE = Reference(torch.float64)
BALANCED, OTHER = replace(TRUE, balanced=True), replace(TRUE, free_branches=True)
CUT = Site("layer", "detach", "model.py:1")
HELD = replace(TRUE, held=frozenset([CUT]))
COARSE = Standard.at(2**-7)
ONE = Sample(("w",), rivals=(TRUE,))


def measured(link, size, error=0.0, reference=TRUE, probe=Probe.EXACT, weight=Weight.PROOF, standard=FINE, **more):
    question = Question(link, more.pop("tensors", ("w",)), reference, sites=more.pop("sites", ()))
    gap = Gap(size, **{"backprop": 1.0, "true": 1.0, "along": 1.0, "error": error, **more})
    return Measurement(question, dict.fromkeys(question.tensors, gap), probe, weight, standard)


def glance(size, link=Link.WHOLE, reference=TRUE, **more):
    return measured(link, size, 0.0, reference, Probe.RANDOM, Weight.GLANCE, **more)


def joint(size, error, reference=TRUE, **more):
    return measured(Link.RULE, size, error, reference, Probe.RANDOM, Weight.DOUBT, **more)


FOLLOWED, RULE_HOLDS = measured(Link.RUN, 1e-7, weight=Weight.GLANCE), glance(1e-7, Link.RULE)
DOUBT, PROOF = joint(0.01, 1e-7), measured(Link.RULE, 0.01, 1e-7, BALANCED)
STRAYED = measured(Link.RUN, 0.5, 0.01, weight=Weight.DOUBT, standard=COARSE)
NEARBY = measured(Link.RUN, 0.5, 0.01, replace(TRUE, nudged=True), standard=COARSE)
ROUNDING_ONLY = measured(Link.ZERO, 1e-9, 1e-9, backprop=1e-9, true=0.0, weight=Weight.GLANCE)
AT_ZERO = glance(1e-12, backprop=0.0, true=0.0, yardstick=1e-3)
FLAT = measured(Link.RULE, 1.0, 1e-7, BALANCED, true=0.0)

TABLE = {
    "nothing measured": ([], Status.UNRESOLVED),
    "one close direction": ([glance(3e-5)], Status.CHECKED),
    "one direction is too few": ([glance(2e-4)], Status.UNRESOLVED),
    "two are enough": ([glance(2e-4)] * 2, Status.CHECKED),
    "a step too short for this gradient": ([glance(1e-6, yardstick=100.0)], Status.UNRESOLVED),
    "a glance accuses nobody": ([glance(0.5)], Status.UNRESOLVED),
    "both links": ([FOLLOWED, RULE_HOLDS], Status.CHECKED),
    "only the rule": ([RULE_HOLDS], Status.UNRESOLVED),
    "links of different references": ([FOLLOWED, glance(1e-7, Link.RULE, OTHER)], Status.UNRESOLVED),
    "a cut does not change the backward": ([FOLLOWED, DOUBT, glance(1e-7, Link.RULE, HELD)], Status.CHECKED),
    "a joint gap is only a doubt": ([FOLLOWED, DOUBT], Status.DOUBTED),
    "a gap within the noise is none": ([FOLLOWED, joint(0.01, 0.01)], Status.UNRESOLVED),
    "a proved rule": ([FOLLOWED, DOUBT, PROOF], Status.BROKEN),
    "below the tolerance": ([FOLLOWED, DOUBT, measured(Link.RULE, 1e-3, 1e-7, BALANCED)], Status.CHECKED),
    "the true derivative has not been tried": ([FOLLOWED, PROOF], Status.DOUBTED),
    "the cuts are not settled": ([FOLLOWED, DOUBT, measured(Link.RULE, 0.01, 1e-7)], Status.DOUBTED),
    "the real step was not compared": ([DOUBT, PROOF], Status.DOUBTED),
    "the real step did something else": ([STRAYED, DOUBT, PROOF], Status.DOUBTED),
    "a sharp rival agrees": ([FOLLOWED, DOUBT, PROOF, glance(1e-7, Link.RULE, HELD)], Status.CHECKED),
    "a blunt one does not count": (
        [FOLLOWED, DOUBT, PROOF, *[joint(0.05, 0.05, OTHER, standard=COARSE)] * 4],
        Status.BROKEN,
    ),
    "agreement between kernels vouches for nothing": (
        [FOLLOWED, joint(1e-7, 1e-7, replace(BALANCED, spares_kernels=True))],
        Status.UNRESOLVED,
    ),
    "a run that strays once": ([RULE_HOLDS, STRAYED], Status.DOUBTED),
    "and again after a nudge": ([RULE_HOLDS, STRAYED, NEARBY], Status.BROKEN),
    "but not after a nudge": ([RULE_HOLDS, STRAYED, replace(FOLLOWED, question=NEARBY.question)], Status.DOUBTED),
    "from a reference that is not known to be right": ([STRAYED, NEARBY], Status.DOUBTED),
    "16 bits, 3% off": ([RULE_HOLDS, measured(Link.RUN, 0.03, standard=COARSE)], Status.CHECKED),
    "16 bits, all rounding": ([RULE_HOLDS, measured(Link.RUN, 0.5, 0.5, standard=COARSE)], Status.UNRESOLVED),
    "rounding around zero": ([ROUNDING_ONLY, AT_ZERO], Status.UNEXERCISED),
    "rounding alone says nothing of the truth": ([ROUNDING_ONLY], Status.UNRESOLVED),
    "small is not unexercised": (
        [replace(ROUNDING_ONLY, gaps={"w": Gap(1e-9, 1e-9, 0, error=1e-16)}), AT_ZERO],
        Status.UNRESOLVED,
    ),
    "a gradient that the loss ignores may be rounding": ([FOLLOWED, DOUBT, FLAT], Status.DOUBTED),
    "unless it is more": ([FOLLOWED, DOUBT, FLAT, measured(Link.ZERO, 1.0, 1e-7, true=0.0)], Status.BROKEN),
    "every entry outweighs a direction": ([glance(1e-6), measured(Link.WHOLE, 0.1)], Status.BROKEN),
    "a hook": ([glance(1e-6), measured(Link.HOOK, 0.5)], Status.BROKEN),
    "not finite": ([malformed(["w"])], Status.BROKEN),
}


@pytest.mark.parametrize("name", TABLE)
def test_the_status_of_one_tensor(name):
    found, status = TABLE[name]
    judgement = judge(ONE, found, Policy())
    verdict = {Status.BROKEN: "fail", Status.CHECKED: "pass", Status.UNEXERCISED: "pass"}.get(status, "inconclusive")
    assert (judgement.rulings["w"].status, judgement.verdict) == (status, verdict)


@pytest.mark.parametrize("link", [Link.WHOLE, Link.RULE, Link.RUN])
@pytest.mark.parametrize("probe", Probe)
@pytest.mark.parametrize(("size", "error"), [(nan, 0), (0, nan), (nan, nan), (0, inf), (inf, inf)])
def test_what_is_not_a_number_neither_agrees_nor_accuses(link, probe, size, error):
    other = {Link.RULE: [FOLLOWED], Link.RUN: [RULE_HOLDS]}.get(link, [])
    assert judge(ONE, [*other, *[measured(link, size, error, probe=probe)] * 4], Policy()).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("resolved", "coarse", "verdict"),
    [(8, False, "pass"), (7, False, "inconclusive"), (5, True, "pass"), (4, True, "inconclusive")],
)
def test_how_many_tensors_may_stay_unresolved(resolved, coarse, verdict):
    names = tuple("abcdefghij")
    assert judge(Sample(names, coarse=coarse), [glance(1e-6, tensors=names[:resolved])], Policy()).verdict == verdict


@pytest.mark.parametrize(
    ("policy", "starving", "weight", "verdict"),
    [
        (Policy(), False, Weight.DOUBT, "pass"),
        (Policy(cuts_fail=True), False, Weight.DOUBT, "fail"),
        (Policy(), True, Weight.PROOF, "fail"),
        (Policy(must_check=["v"]), False, Weight.DOUBT, "inconclusive"),
    ],
)
def test_the_policy(policy, starving, weight, verdict):
    found = [glance(1e-6, reference=HELD), measured(Link.CUT, 0.5, 0, HELD, Probe.RANDOM, weight, sites=(CUT,))]
    assert judge(replace(ONE, starving=frozenset(["w"] * starving)), found, policy).verdict == verdict


def test_the_end_of_time_spoils_a_pass_and_never_a_failure():
    late = Obstacle("out of time", Trouble.TIME)
    assert judge(ONE, [FOLLOWED, DOUBT, PROOF, late], Policy()).verdict == "fail"
    judgement = judge(ONE, [glance(1e-6), late], Policy())
    assert (judgement.verdict, judgement.obstacle, judgement.named(Status.CHECKED)) == ("inconclusive", late, ("w",))


def test_redrawn_masks_need_the_compiled_code_too():
    sample, compiled = replace(ONE, redraws=True), glance(1e-6, reference=Reference(compiled=True))
    verdicts = [
        judge(sample, found, Policy()).verdict for found in ([glance(1e-6)], [compiled], [glance(1e-6), compiled])
    ]
    assert verdicts == ["inconclusive", "inconclusive", "pass"]

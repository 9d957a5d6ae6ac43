"""What the measurements of single kernels say about the parameters that lie behind them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf

from gradguard.decide.findings import Finding
from gradguard.measurement import FINE, Link, Weight

Calls = Mapping[int, Sequence[Finding]]
"""For each kernel call, the latest finding on each of its operands."""


def by_call(findings: Mapping[str, Sequence[Finding]]) -> Calls:
    calls = defaultdict(list)
    for found in findings.values():
        if found and found[-1].link is Link.KERNEL:
            calls[found[-1].question.kernels[0]].append(found[-1])
    return calls


def is_proof(finding: Finding) -> bool:
    return finding.differs and finding.weight is Weight.PROOF


def verdicts_of(calls: Calls) -> dict[str, Finding]:
    """For each parameter, the least favourable finding of a 16-bit kernel that it lies behind.

    Among one call's operands that agree the sharpest speaks, since a faint one carries little of the gradient.
    """
    worst: dict[str, Finding] = {}
    for operands in calls.values():
        speaks: dict[str, Finding] = {}
        coarse = [finding for finding in operands if finding.standard != FINE]
        for finding in sorted(coarse, key=lambda f: (not f.agrees, is_proof(f), -_resolution(f))):
            speaks.update(dict.fromkeys(finding.question.tensors, finding))
        worst |= {name: f for name, f in speaks.items() if name not in worst or _gravity(f) > _gravity(worst[name])}
    return worst


def is_settled(operands: Sequence[Finding]) -> bool:
    return all(finding.is_sharp_at_zero for finding in verdicts_of({0: operands}).values())


def may_be_spared(operands: Sequence[Finding]) -> bool:
    """A 16-bit kernel answers for itself in the verdict. A finer one has to have been found right."""
    return all(finding.standard != FINE or finding.is_sharp_at_zero for finding in operands)


def _resolution(finding: Finding) -> float:
    return finding.limit / finding.gap.unit if finding.agrees and finding.gap.unit else inf


def _gravity(finding: Finding) -> tuple[bool, float]:
    return (True, finding.gap.distance.distance) if is_proof(finding) else (False, _resolution(finding))

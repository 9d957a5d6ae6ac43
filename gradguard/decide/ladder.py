"""What to try next: one table, which a check climbs once from the top, the cheapest methods first."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from gradguard.constants import DIRECTIONS
from gradguard.decide import questions, references
from gradguard.decide.inquiry import Inquiry
from gradguard.measurement import Measurement, Question, Reference
from gradguard.methods import apart, comparison, cuts, entries, hooks, joint, rounding
from gradguard.methods.bench import Bench
from gradguard.methods.kernels import visits

Method = Callable[[Bench, Question], Iterable[Measurement]]


class Rung(NamedTuple):
    asks: Callable[[Inquiry, Reference], Iterator[Question]]
    method: Method
    directions: int = 1
    """How often a question may be asked while its answers are promising."""


LADDER: list[tuple[Callable[[Inquiry], Iterator[Reference]], list[Rung]]] = [
    # Shortcuts, which can only agree.
    (references.once, [Rung(questions.faint_before, rounding.recalled), Rung(questions.faint, rounding.repeated)]),
    (references.shortcuts, [Rung(questions.whole, joint.glance, 2)]),
    (references.near_misses, [Rung(questions.whole, joint.glance, 2)]),
    (references.lean_backward, [Rung(questions.run, comparison.compare)]),
    # Each kernel alone. This can prove a fault, and lets the lean references spare it.
    (
        references.once,
        [
            Rung(questions.each_kernel, visits.quickly),
            Rung(questions.kernels_again, visits.with_curvature),
            Rung(questions.kernels_in_doubt, visits.carefully),
        ],
    ),
    (references.lean, [Rung(questions.rule, joint.glance, 2)]),
    (references.last_lean, [Rung(questions.few_suspects, joint.glance, 2)]),
    # A reference backward, and error bars. These can raise a doubt.
    (
        references.backwards,
        [
            Rung(questions.run, comparison.compare),
            Rung(questions.rule, joint.glance, 2),
            Rung(questions.balance_quickly, joint.glance, 2),
            Rung(questions.rule_carefully, joint.at_random, DIRECTIONS),
            Rung(questions.rule_by_size, joint.along_gradients, DIRECTIONS),
            Rung(questions.balance, joint.at_random, DIRECTIONS),
            Rung(questions.balance_by_size, joint.along_gradients, DIRECTIONS),
            Rung(questions.between_kernels, joint.at_random, DIRECTIONS),
            Rung(questions.true_derivative, joint.at_random, DIRECTIONS),
        ],
    ),
    (
        references.second_opinions,
        [
            Rung(questions.at_each_step, joint.at_random, DIRECTIONS),
            Rung(questions.in_size, joint.along_gradients, DIRECTIONS),
            Rung(questions.run, comparison.compare),
        ],
    ),
    # Each tensor on its own. These can prove a doubt, or lay it.
    (
        references.in_doubt,
        [
            Rung(questions.repair, apart.by_repair),
            Rung(questions.bystanders, joint.at_random, DIRECTIONS),
            Rung(questions.each_tensor, apart.by_slopes),
            Rung(questions.spurious, rounding.repeated),
            Rung(questions.real_gradient, apart.by_slopes),
        ],
    ),
    (
        references.runs_in_doubt,
        [Rung(questions.only_noise, rounding.repeated), Rung(questions.nearby, comparison.compare_nearby)],
    ),
    (
        references.compiled,
        [
            Rung(questions.at_each_step, joint.at_random, DIRECTIONS),
            Rung(questions.in_size, joint.along_gradients, DIRECTIONS),
            Rung(questions.each_tensor, apart.by_slopes),
        ],
    ),
    # What lies beside the chain.
    (
        references.decisive,
        [
            Rung(questions.cuts, cuts.effect, DIRECTIONS),
            Rung(questions.starving, cuts.effect, DIRECTIONS),
            Rung(questions.every_entry, entries.wiggle),
        ],
    ),
    (references.once, [Rung(questions.hooks, hooks.across_each)]),
]


def climb(inquiry: Inquiry) -> Iterator[tuple[Method, Question]]:
    """The caller hands each answer to ``inquiry`` before it takes the next question."""
    for choose, rungs in LADDER:
        for reference in choose(inquiry):
            for rung in rungs:
                for question in rung.asks(inquiry, reference):
                    for _ in range(DIRECTIONS if inquiry.insists and rung.directions > 1 else rung.directions):
                        answered = len(inquiry.found)
                        yield rung.method, question
                        fresh = inquiry.found[answered:]
                        if not (fresh and isinstance(fresh[-1], Measurement) and inquiry.is_promising(question)):
                            break

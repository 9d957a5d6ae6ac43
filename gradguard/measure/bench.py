"""What the stages of one check share: the tape, the gradient under test, and what the caller has asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from gradguard.allow import Allowances
from gradguard.constants import DRIFT
from gradguard.measure.groups import Group, Groups
from gradguard.measure.hints import Hints
from gradguard.measure.profile import Profile
from gradguard.measurement import TF32, Standard
from gradguard.replay.replay import Replay
from gradguard.report import Site
from gradguard.step.capture import Backprop
from gradguard.tape.dataflow import Dataflow
from gradguard.tape.evaluate import Pass, evaluate
from gradguard.tape.schedule import Tap, program_of
from gradguard.tape.tape import Call, Phase, Tape
from gradguard.tensors import EPSILON, is_coarse, widest_dtype

BYTES_PER_ACTIVATION, BYTES_PER_WEIGHT = 16, 48
"""In float64: a value and its gradient; a weight and the gradients that a comparison of all tensors holds at once."""
SMALL = 256 << 20
"""Bytes that no run minds."""
ADAPTERS = 32
"""A model has at least this many times the entries of its adapters."""


@dataclass(frozen=True)
class Leeway:
    """What may differ from the derivative."""

    allow: Allowances = field(default_factory=Allowances)
    surrogates: bool = True
    solvers: bool = True
    """And estimators."""
    cuts: bool = True


class Bench:
    """Whatever decides what runs next is the same on all ranks."""

    def __init__(self, replay: Replay, tape: Tape, profile: Profile, real: Backprop, leeway: Leeway, hints: Hints):
        self.replay, self.tape, self.profile, self.real = replay, tape, profile, real
        self.leeway, self.hints, self.peers, self.facts = leeway, hints, replay.peers, replay.facts
        self.names, self.dataflow = list(real.gradients), Dataflow(tape)
        flags = (
            tape.has_16_bits,
            tape.rounds_float32,
            any(kernel.opaque for kernel in tape.kernels),
            self.facts.compiled,
        )
        has_16_bits, self.rounds_float32, self.has_opaque_kernels, self.is_compiled = map(bool, self.peers.sum(flags))
        self.epsilon = self.peers.max(tape.epsilon) or EPSILON[torch.float32]
        self.is_coarse, self.widest = is_coarse(self.epsilon), widest_dtype(replay.step.device)
        self.wide = torch.float32 if has_16_bits and not self.rounds_float32 else self.widest
        """The cheapest dtype whose rounding is negligible beside the step's."""
        self.standard = TF32 if self.is_coarse and not has_16_bits else Standard.at(self.epsilon)
        """For the real gradient."""
        cuts = self.peers.union((site, tape.cuts[site] or self.allows(site)) for site in self.dataflow.cuts)
        self.exempt_cuts = frozenset(site for site, is_exempt in cuts if is_exempt)
        """PyTorch's own, and those that are allowed."""
        self.reported_cuts = [site for site, _ in cuts if site not in self.exempt_cuts]

    def run(self, steps: Iterable[Call | Tap], terms: Pass, *, is_frugal: bool = False) -> None:
        program = program_of(steps, is_shifted=terms.shift is not None, is_frugal=is_frugal)
        evaluate(self.replay, self.tape, program, terms, self.hints.kernel_facts)

    def allows(self, site: Site, function: Any = None, applied_at: str = "") -> bool:
        return self.leeway.allow.cover(site, self.replay.locator.modules, function, applied_at)

    def is_declared(self, group: Group) -> bool:
        kernel = group.kernel
        is_allowed = kernel is not None and self.allows(kernel.site, kernel.function, kernel.applied_at)
        return is_allowed or any(map(self.allows, group.sites))

    @property
    def admits_solvers(self) -> bool:
        """And estimators. Their evidence takes passes that the ranks would not agree on."""
        return self.leeway.solvers and self.peers.size == 1

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.tape)

    @cached_property
    def is_small(self) -> bool:
        """Whether a float64 pass may keep all activations and gradients."""
        activations = sum(view.entries for call in self.tape.calls(Phase.FORWARD) for view in call.results if view)
        size = BYTES_PER_ACTIVATION * activations + BYTES_PER_WEIGHT * sum(self.profile.count.values())
        return not self.peers.any(size > SMALL)

    @cached_property
    def has_few_trained_entries(self) -> bool:
        """As with adapters, whose wide gradients can be kept for further directions."""
        return ADAPTERS * sum(self.profile.count.values()) <= sum(t.numel() for t in self.tape.inputs.values())

    def repeats(self, loss: float, expected: float) -> bool:
        """Whether two losses are the same but for the order of their sums. One near zero is judged by its terms."""
        reaches = (self.profile.reach(name) / abs(self.replay.scale) for name in self.names if self.profile.norm[name])
        drift = max([abs(expected), *reaches]) * self.epsilon * (2 if self.is_coarse else DRIFT)
        return not self.peers.any(not (loss == expected or abs(loss - expected) <= drift))

    def behind_cuts(self, sites: Iterable[Site]) -> list[str]:
        """The parameters that lose a path at these cuts."""
        views = [view for site in sites for view in self.dataflow.cuts.get(site, ())]
        return self.in_order(self.dataflow.behind(views), list(self.replay.step.parameters))

    def in_order(self, names: Iterable[str], among: Sequence[str] | None = None) -> list[str]:
        """Those of all ranks that are sampled."""
        found = set(self.peers.union(names))
        return [name for name in (self.names if among is None else among) if name in found]

"""What the methods of one check share: the replay, the gradient under test, and whatever has been built from them."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from math import isfinite
from typing import Any

import torch

from gradguard.allow import Allowances
from gradguard.constants import CLEARANCE, DRIFT, LONGEST_STEP, MARGIN, TOLERANCE
from gradguard.errors import Abort
from gradguard.measurement import AS_IT_RAN, TF32, Gap, Link, Reference, Standard
from gradguard.methods.balance import Balance
from gradguard.methods.directions import Fold
from gradguard.methods.graph import Call
from gradguard.methods.imbalances import Imbalances, find_imbalances, settle_cuts
from gradguard.methods.inexact import find_inexact
from gradguard.methods.kernels.natures import learn_natures
from gradguard.methods.leniency import Leniency, Nature
from gradguard.methods.profile import Profile
from gradguard.methods.readers import CompiledReader, LossReader, PropagatedReader, SlopeReader
from gradguard.methods.sparing import Notes
from gradguard.replay.footprint import Footprint
from gradguard.replay.formats import PRODUCTS, product_format
from gradguard.replay.plan import Plan
from gradguard.replay.recording import KernelCall, parameters_behind
from gradguard.replay.replay import Outcome, Replay
from gradguard.report import Site
from gradguard.step.capture import Backprop, Gradients
from gradguard.tensors import EPSILON, is_coarse, widest_dtype


class Bench:
    def __init__(
        self, replay: Replay, backprop: Backprop, allow: Allowances, rounding: Mapping[str, Gap], leniency: Leniency
    ) -> None:
        self.leniency, self._has_studied = leniency, set[bool]()
        self.inexact: dict[Site, float] = {}
        """The solvers and estimators that are excused, and by what share they are off."""
        self.replay, self.names, self._allow = replay, list(backprop.gradients), allow
        self.real = self.backprop = backprop
        """The two differ where compiled code draws its own random numbers. ``backprop`` is then an eager step's."""
        self.rounding = dict(rounding)
        """Earlier gaps whose error bar is measured rounding."""
        self.imitations: dict[Reference, list[tuple[float, dict[str, Gap]]]] = {}
        self.compared: dict[tuple[Link, Reference], tuple[Gradients, Gradients]] = {}
        """The two sides of each exact comparison, for the diagnosis."""
        self._profiles: dict[Reference | bool, Profile] = {}
        self._backward: tuple[Reference, Outcome] | None = None
        self._readers: dict[Reference, SlopeReader] = {}
        self._imbalances: dict[Reference, Imbalances] = {}
        self.allowed_kernels: set[KernelCall] = set()
        self.blocks_repeat = False
        """A lean backward pass has run, so this step's modules can be computed again."""

        peers, recording = replay.peers, replay.recording
        self.widest, self.coarse = widest_dtype(replay.step.device), peers.any(is_coarse(recording.epsilon))
        has_16_bits = peers.any(recording.formats.has_16_bits)
        self.standard = TF32 if self.coarse and not has_16_bits else Standard.at(peers.max(recording.epsilon))
        """For the real gradient."""
        self.has_kernels = peers.any(bool(recording.kernels))
        self.has_opaque_kernels = peers.any(any(kernel.opaque for kernel in recording.kernels))
        self.kernel_branches = peers.max(recording.kernel_branches)
        kinds = {kind for operator, kind in PRODUCTS.items() if operator in recording.outline}
        self.rounds_float32 = peers.any(any(product_format(replay.step.device, k) != torch.float32 for k in kinds))
        """Products in float32 would be no reference."""
        self.draws_when_compiled = peers.any(recording.draws_when_compiled)
        self.used = set(peers.union(recording.used))
        self.bit_exact = not peers.any(recording.loss != backprop.loss or is_coarse(recording.loss_epsilon))
        """Whether the replay gave the real loss to the last bit. 16 bits would agree by chance."""
        cuts = peers.union((site, source.own or self.excuses(site)) for site, source in recording.cuts.items())
        self.silent_cuts = frozenset(site for site, silent in cuts if silent)
        """PyTorch's own, and those that are allowed."""
        self._cuts = [site for site, _ in cuts if site not in self.silent_cuts]
        self.loud_cuts = frozenset(self._cuts)
        narrower = self.widest == torch.float64 and recording.epsilon > EPSILON[torch.float64]
        self.can_propagate, self.propagation_pays = narrower and peers.size == 1, recording.is_heavy

    def excuses(self, site: Site, call: Call | None = None) -> bool:
        function, applied_at = (call.function, call.applied_at) if call else (None, "")
        return self.allows(site, function, applied_at)

    def allows(self, site: Site, function: Any, applied_at: str) -> bool:
        return self.leniency.is_surrogate(site) or site in self.inexact or self.is_declared(site, function, applied_at)

    def is_declared(self, site: Site, function: Any, applied_at: str) -> bool:
        return self._allow.cover(site, self.replay.locator.modules, function, applied_at)

    def study_kernels(self, *, only_opaque: bool) -> None:
        if (self.leniency.surrogates or self.leniency.inexact) and only_opaque not in self._has_studied:
            self._has_studied.add(only_opaque)
            learn_natures(self.replay, self.leniency.natures, only_opaque=only_opaque)

    @property
    def balances(self) -> list[Balance]:
        return [reader for reader in self._readers.values() if isinstance(reader, Balance)]

    @cached_property
    def _notes(self) -> Notes:
        return Notes(Fold(self.replay.next_seed()))

    @cached_property
    def folded(self) -> Gradients:
        return self._notes.fold.each(self.backprop.gradients)

    @property
    def outline(self) -> set[Hashable]:
        """The code that ran, its cuts, and whether each sampled tensor has a gradient."""
        tensors = ((name, norm > 0) for name, norm in self.profile().norm.items())
        return {*self.replay.recording.outline, *self.silent_cuts, *self.loud_cuts, *tensors}

    def take_eager_step(self) -> None:
        outcome = self.replay.record_backward()
        self.backprop = replace(self.real, loss=outcome.loss, gradients=outcome.gradients)
        self.bit_exact = True
        self._profiles.clear()

    def plan(self, reference: Reference) -> Plan:
        return Plan(
            reference.dtype,
            held=reference.held,
            free_branches=reference.free_branches,
            free_in_kernels=reference.free_in_kernels,
            native_kernels=reference.native_kernels,
            staircases=frozenset(filter(self.leniency.is_surrogate, self.leniency.natures)),
        )

    def backward_plan(self, reference: Reference) -> Plan:
        fold = self._notes.fold if reference.lean else None
        return replace(self.plan(reference.backward), backward=True, fold=fold, modules_are_blocks=reference.lean)

    def backward(self, reference: Reference) -> Outcome:
        """The reference backward. Only the latest is kept."""
        if self._backward is None or self._backward[0] != reference.backward:
            self.record_backward(leanly=reference.lean)
            self._backward = None
            self._notes.of_kernel.clear()
            self._profiles = {key: profile for key, profile in self._profiles.items() if isinstance(key, bool)}
            plan = replace(self.backward_plan(reference), watch=self._notes)
            self._backward = reference.backward, self.replay.run(plan)
            self.blocks_repeat |= reference.lean
        return self._backward[1]

    def record_backward(self, *, leanly: bool) -> None:
        earlier = self.replay.recording
        self.replay.record_leanly() if leanly else self.replay.record_backward()
        if self.replay.recording is not earlier:
            self._readers.clear()  # they follow the recording that has been replaced

    def profile(self, link: Link = Link.WHOLE, reference: Reference = AS_IT_RAN) -> Profile:
        """Of the gradient that this link tests."""
        key = reference.backward if link is Link.RULE else reference.compiled
        if key not in self._profiles:
            source = self.backward(reference) if link is Link.RULE else self.real if key else self.backprop
            is_folded = link is Link.RULE and reference.lean
            profile = Profile(self.replay, source.gradients, self._notes.fold if is_folded else None)
            if not isfinite(sum(profile.norm.values())):
                raise Abort("the gradient is not finite when the step is repeated in a wider dtype.")
            self._profiles[key] = profile
        return self._profiles[key]

    def has_reader(self, reference: Reference) -> bool:
        return reference in self._readers

    def reader(self, reference: Reference) -> SlopeReader:
        if reference not in self._readers:
            reader = self._balance(reference) if reference.balanced else self._new_reader(reference)
            self._readers[reference] = reader
        return self._readers[reference]

    def _new_reader(self, reference: Reference) -> SlopeReader:
        replay, plan = self.replay, self.plan(reference)
        if reference.propagated:
            spared = {replay.recording.kernels[index] for index in reference.spared}
            return PropagatedReader(replay, plan, self._notes, spared | self.allowed_kernels)
        if reference.lean:
            return LossReader(replay, replace(plan, dtype=self.widest, grad=False, resident=False))
        if not reference.compiled:
            lightly = replace(plan, grad=False, resident=False, shortcuts=True)
            return LossReader(replay, plan if replay.recording.has_backward else lightly)
        reader = CompiledReader(replay)
        if replay.peers.any(
            not abs(reader.local_loss - self.real.loss) <= MARGIN * reader.epsilon * abs(self.real.loss)
        ):
            raise Abort("the compiled step gives another loss when it runs again.", ways_out=True)
        return reader

    def _balance(self, reference: Reference) -> Balance:
        expected, profile = self.replay.total_loss(self.backward(reference).loss), self.profile(Link.RULE, reference)
        self.study_kernels(only_opaque=False)
        plan = replace(self.plan(reference), held=self.silent_cuts | self.loud_cuts)
        balance = Balance(self.replay, plan, self.excuses, spare_kernels=reference.spares_kernels)
        rounding = max([balance.digit, *(balance.epsilon * reach for reach in profile.reaches(self.names))])
        if not abs(balance.loss - expected) <= DRIFT * MARGIN * rounding:
            raise Abort("the loss changes from one replay to the next.", ways_out=True)
        if self.leniency.inexact and self.replay.peers.size == 1:
            solvers = [*self.leniency.solvers, *self._handed_a_solution(balance, profile)]
            if found := find_inexact(balance, profile, self.excuses, self.loud_cuts, solvers):
                self.inexact |= found
                self.leniency.natures |= dict.fromkeys(found, Nature.SOLVER)
                balance.excuse(self.excuses)
        settle_cuts(balance, profile, self._cuts)
        return balance

    def _handed_a_solution(self, balance: Balance, profile: Profile) -> list[Site]:
        """A solver may run outside the graph, and leave it to a ``Function`` to put the gradient back."""
        sites = [kernel.site for kernel in self.replay.recording.kernels if kernel.site and kernel.follows_a_solver]
        settle_cuts(balance, profile, self._cuts if sites else [])
        return [] if self.loud_cuts <= balance.plan.held else sites

    def loss_reader(self, reference: Reference) -> LossReader:
        """Plain differences of the same function, which know nothing of surrogates."""
        plain = replace(reference.backward, held=self.reader(reference).plan.held)
        reader = self.reader(replace(plain, dtype=self.widest, propagated=False) if plain.propagated else plain)
        assert isinstance(reader, LossReader)
        return reader

    def quickest_reader(self, reference: Reference) -> SlopeReader:
        reader = self.reader(reference)
        return self.loss_reader(reference) if isinstance(reader, Balance) and not reader.excuses_any else reader

    def imbalances(self, reference: Reference, names: Collection[str]) -> Imbalances:
        if reference not in self._imbalances:
            balance = self.reader(reference)
            assert isinstance(balance, Balance)
            self._imbalances[reference] = find_imbalances(balance, self.profile(Link.RULE, reference), names)
        return self._imbalances[reference]

    def kernels_to_visit(self) -> list[int]:
        calls = enumerate(self.replay.recording.kernels)
        return [index for index, call in calls if call.is_users and (is_coarse(call.epsilon) or call.is_noisy)]

    def has_coarse_kernels(self, reference: Reference) -> bool:
        readers = [reader for key, reader in self._readers.items() if key.backward == reference.backward]
        return any(reader.wide and is_coarse(reader.kernel_epsilon) for reader in readers)

    def resolves(self, reference: Reference, name: str, rounding: float) -> bool:
        """Whether the reference backward's gradient stands clear of its own share of the real step's ``rounding``."""
        real = self.replay.recording.epsilon
        epsilon = max(EPSILON[reference.dtype] if reference.dtype else real, self.backward(reference).kernel_epsilon)
        clear = self.profile(Link.RULE, reference).norm[name] > CLEARANCE * rounding * epsilon / real
        return self.replay.peers.any(clear)

    @property
    def footprint(self) -> Footprint:
        entries, counts = self.replay.recording.entries, self.profile().count
        return Footprint(entries, {name: counts[name] for name in self.names})

    def is_within_reach(self, name: str) -> bool:
        """False for a gradient so small that the last digits of a float64 loss could not show it to be wrong."""
        reaches, digit = (
            self.profile().reaches([name]),
            EPSILON[torch.float64] * abs(self.replay.total_loss(self.backprop.loss)),
        )
        return not reaches or LONGEST_STEP * reaches[0] * TOLERANCE**0.5 > digit

    def held_loud_cuts(self, reference: Reference) -> list[Site]:
        held = self.reader(reference).plan.held if reference.balanced else reference.held
        return [site for site in self._cuts if site in held]

    def behind(self, sites: Collection[Site]) -> list[str]:
        """The parameters that lose a path at these cuts."""
        cuts = self.replay.recording.cuts
        names = set(self.replay.peers.union(name for site in sites if site in cuts for name in cuts[site].parameters()))
        return [name for name in self.replay.step.parameters if name in names]

    def differing_by_design(self, reference: Reference) -> set[str]:
        """The parameters behind a held cut or a surrogate, and those whose gradient PyTorch alters."""
        reader, local = self._readers.get(reference), set(self.replay.recording.altered_by_design)
        for group in reader.groups if isinstance(reader, Balance) else ():
            local |= parameters_behind(group.origins) if group.excused else set()
        return {*self.replay.peers.union(local), *self.behind(reader.plan.held if reader else reference.held)}

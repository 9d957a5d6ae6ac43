"""From imbalances to places in the user's code. A wrong name is worse than none."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.allow import entry_for
from gradguard.errors import Abort
from gradguard.measurement import Reference
from gradguard.methods.balance import OUTSIDE, Balance, Group
from gradguard.methods.bench import Bench
from gradguard.methods.graph import Call, is_dense
from gradguard.methods.imbalances import Imbalances, find_imbalances
from gradguard.methods.profile import Profile
from gradguard.methods.steps import scaling_for
from gradguard.replay.plan import Observer
from gradguard.replay.replay import ReplayError
from gradguard.replay.sites import is_custom
from gradguard.replay.standins import name_of
from gradguard.report import Site
from gradguard.tensors import tensors_in

_SECOND_PASS = (
    "The gradient comes from a backward pass inside that hook. If the hook runs the forward again, "
    "it must use the same weights, inputs and random numbers, such as dropout's, as the first time."
)


@dataclass
class Blame:
    culprits: dict[Site, Call | None] = field(default_factory=dict)
    candidates: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    imbalances: dict[str, float] = field(default_factory=dict)
    symptom: str = ""
    """Where the figures alone would mislead."""

    def add(self, sites: list[Site], call: Call | None = None, *, could_be_meant: bool = False) -> None:
        sites = list(dict.fromkeys(sites))
        if len(sites) != 1:
            self.candidates += [site for site in sites if site not in self.candidates]
        elif sites[0] not in self.culprits:
            self.culprits[sites[0]] = call
            if could_be_meant and (entry := entry_for(sites[0], call and call.function)) not in self.allow:
                self.allow.append(entry)


def bisect_sites(sites: list[Site], matter: Callable[[list[Site]], bool]) -> list[Site]:
    """The sites that matter on their own, found by testing halves."""
    if not sites or not matter(sites):
        return []
    half = len(sites) // 2
    return bisect_sites(sites[:half], matter) + bisect_sites(sites[half:], matter) if half else sites


def blame_imbalances(bench: Bench, imbalances: Imbalances, blame: Blame) -> None:
    balance = imbalances.balance
    for group in imbalances.groups:
        calls = [balance.graph.calls[index] for index in group.calls]
        custom = [call for call in calls if call.is_custom]
        if group.edge is not None:
            hooks = balance.sites(group)
            blame.add(hooks or list(balance.graph.spoilers.values()), could_be_meant=bool(hooks))
            if group.edge == OUTSIDE and hooks:
                blame.symptom = "not the gradient of the loss that the forward pass computed"
                blame.notes.append(_SECOND_PASS)
        elif writers := _writers(balance, group):
            blame.add(writers)
        elif any(call.function is torch.autograd.grad for call in calls) and _blame_second_order(bench, balance, blame):
            continue
        elif custom:
            blame.add([call.site for call in custom], custom[0], could_be_meant=True)
        elif not calls or any(
            balance.graph.call_of(node) is None and "AsStrided" not in node.name() for node in group.nodes
        ):
            blame.candidates += _unseen(balance, group)
        elif stray := _stray_input(bench, balance, group):
            blame.candidates.append(stray)
        else:
            blame.add(_merged(balance.sites(group)), could_be_meant=True)
    for group, size in zip(balance.groups, imbalances.sizes, strict=True):
        for site in () if group.excused or group.communicates else balance.sites(group)[-1:]:
            blame.imbalances[site.module] = max(size, blame.imbalances.get(site.module, 0.0))


def blame_precision(bench: Bench, reference: Reference, broken: list[str], blame: Blame) -> None:
    """The fault needs the real dtypes, so balance with kernels in those, and failing that with everything in them."""
    blame.notes.append(
        "The same backward is right in a wider dtype: the fault lies on the path for the step's own dtypes."
    )
    for narrower in [replace(reference, native_kernels=True)] * bench.has_kernels + [Reference()]:
        with suppress(ReplayError):
            blame_imbalances(bench, bench.imbalances(replace(narrower, balanced=True), broken), blame)
        if bench.replay.peers.any(bool(blame.culprits or blame.candidates)):
            break


def _blame_second_order(bench: Bench, balance: Balance, blame: Blame) -> bool:
    """The step differentiates a gradient. Which custom backwards are out of balance only then?"""
    customs = list(dict.fromkeys(call.site for call in balance.graph.calls if is_custom(call.function)))
    if not customs or bench.replay.peers.size > 1:
        return False

    def spoil(sites: list[Site]) -> bool:
        plan = replace(balance.plan, repaired=frozenset(customs).difference(sites))
        other = Balance(bench.replay, plan, bench.excuses)
        return bool(find_imbalances(other, Profile(bench.replay, other.gradients), bench.names).groups)

    try:
        found = [] if spoil([]) else bisect_sites(customs, spoil)
    except ReplayError:  # autograd cannot differentiate every forward
        blame.candidates += customs
        return False
    for site in found:
        blame.add([site])
        blame.notes.append(
            f"The step differentiates {site.operation} itself, and that second derivative is wrong. "
            "Compute the backward from saved inputs and outputs, with operations that autograd can follow."
        )
    return bool(found)


def _merged(sites: list[Site]) -> list[Site]:
    """Several calls on one line are one place."""
    return sites[-1:] if len({(site.module, site.location) for site in sites}) == 1 else sites


def _writers(balance: Balance, group: Group) -> list[Site]:
    """Who changed, behind autograd's back, a tensor that this group's operation used or made."""
    graph, sites = balance.graph, []
    for write in graph.writes:
        for index in group.calls:
            tracked = [has_node for address, has_node in graph.calls[index].storages if address == write.address]
            if tracked and write.call not in group.calls and (write.call > index or any(tracked)):
                sites.append(write.site)
    return sites


def _unseen(balance: Balance, group: Group) -> list[Site]:
    """Nodes from TorchScript or C++ have no call of their own. The call that takes their result is the nearest clue."""
    graph = balance.graph
    seen = [graph.sightings[node, 0].call for node in group.nodes if (node, 0) in graph.sightings]
    near = graph.calls[max(seen)] if seen else None
    names = ", ".join(dict.fromkeys(node.name() for node in group.nodes[:4]))
    return [
        Site(
            near.site.module if near else "", f"{names}, which ran just before", near.applied_at if near else "unknown"
        )
    ]


class _Inputs(Observer):
    """Stops a replay at one call, keeping its arguments."""

    def __init__(self, index: int) -> None:
        self._remaining, self.tensors = index, list[Tensor]()

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if self._remaining == 0:
            self.tensors = tensors_in((args, kwargs))
            raise Abort("seen enough")
        self._remaining -= not _torch.inside_functorch()
        return run()


def _stray_input(bench: Bench, balance: Balance, group: Group) -> Site | None:
    """A correct built-in is also out of balance if an input depends on the parameters and has no gradient path."""
    call = balance.graph.calls[group.calls[-1]]
    loose = [i for i, t in enumerate(call.tensors) if is_dense(t) and t.grad_fn is None and name_of(t) is None]
    if not loose or bench.replay.peers.size > 1:
        return None
    profile = Profile(bench.replay, balance.gradients)
    direction = profile.direction(scaling_for(balance, profile, bench.names))
    watcher = _Inputs(group.calls[-1])
    with suppress(ReplayError):
        balance.rerun(direction, watcher)
    if all(i >= len(watcher.tensors) or torch.equal(watcher.tensors[i], call.tensors[i]) for i in loose):
        return None
    return Site(
        call.site.module, f"whatever took an input of {call.function.__name__} out of the graph", call.applied_at
    )

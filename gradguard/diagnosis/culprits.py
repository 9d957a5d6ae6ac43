"""From leaks to places in the user's code. A wrong name is worse than none."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.errors import Abort
from gradguard.probes.graph import Call, is_dense
from gradguard.probes.leaks import Balance, find_leaks
from gradguard.probes.ledger import Account, Ledger
from gradguard.probes.profile import Profile
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.replay import ReplayError
from gradguard.replay.standins import name_of
from gradguard.report import Site
from gradguard.tensors import storage_address, tensors_in
from gradguard.verdict.allow import entry_for
from gradguard.verdict.case import Case, Findings


@dataclass
class Blame:
    culprits: dict[Site, Call | None] = field(default_factory=dict)
    candidates: list[Site] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    imbalances: dict[str, float] = field(default_factory=dict)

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


def blame_leaks(case: Case, balance: Balance) -> Blame:
    blame, ledger = Blame(), balance.ledger
    for leak in balance.leaks:
        account = leak.account
        calls = [ledger.graph.calls[index] for index in account.calls]
        custom = [call for call in calls if call.is_custom]
        if account.edge is not None:
            hooks = ledger.sites(account)
            blame.add(hooks or list(ledger.graph.spoilers.values()), could_be_meant=bool(hooks))
        elif writers := _writers(ledger, account):
            blame.add(writers)
        elif custom:
            blame.add([call.site for call in custom], custom[0], could_be_meant=True)
        elif not calls or any(
            ledger.graph.call_of(node) is None and "AsStrided" not in node.name() for node in account.nodes
        ):
            blame.candidates += _unseen(ledger, account)
        elif stray := _stray_input(case, ledger, account):
            blame.candidates.append(stray)
        else:
            blame.add(_merged(ledger.sites(account)), could_be_meant=True)
    for account, size in zip(ledger.accounts, balance.sizes, strict=True):
        for site in () if account.excused or account.communicates else ledger.sites(account)[-1:]:
            blame.imbalances[site.module] = max(size, blame.imbalances.get(site.module, 0.0))
    return blame


def blame_precision(case: Case, findings: Findings) -> Blame:
    """The fault needs the real dtypes, so balance with kernels in those, and failing that with everything in them."""
    blame = Blame()
    plans = (
        [replace(findings.plan, all_islands=True)] if case.replay.peers.any(case.replay.recording.has_kernels) else []
    )
    for plan in [*plans, Plan()]:
        with suppress(ReplayError):
            ledger = Ledger(case.replay, replace(plan, held=case.all_cuts), case.excuses)
            blame = blame_leaks(case, find_leaks(ledger, list(findings.broken)))
        if case.replay.peers.any(bool(blame.culprits or blame.candidates)):
            break
    blame.notes.append(
        "The same backward is right in a wider dtype: the fault lies on the path for the step's own dtypes."
    )
    return blame


def _merged(sites: list[Site]) -> list[Site]:
    """Several calls on one line are one place."""
    return sites[-1:] if len({(site.module, site.location) for site in sites}) == 1 else sites


def _writers(ledger: Ledger, account: Account) -> list[Site]:
    """Who changed, behind autograd's back, a tensor that this account's operation used or made."""
    graph, sites = ledger.graph, []
    for write in graph.writes:
        for index in account.calls:
            shared = [tensor for tensor in graph.calls[index].tensors if storage_address(tensor) == write.address]
            tracked = any(tensor.grad_fn is not None for tensor in shared)
            if shared and write.call not in account.calls and (write.call > index or tracked):
                sites.append(write.site)
    return sites


def _unseen(ledger: Ledger, account: Account) -> list[Site]:
    """Nodes from TorchScript or C++ have no call of their own. The call that takes their result is the nearest clue."""
    graph = ledger.graph
    seen = [graph.sightings[node, 0].call for node in account.nodes if (node, 0) in graph.sightings]
    near = graph.calls[max(seen)] if seen else None
    names = ", ".join(dict.fromkeys(node.name() for node in account.nodes[:4]))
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


def _stray_input(case: Case, ledger: Ledger, account: Account) -> Site | None:
    """A correct built-in also leaks if one of its inputs depends on the parameters and has no gradient path."""
    call = ledger.graph.calls[account.calls[-1]]
    loose = [i for i, t in enumerate(call.tensors) if is_dense(t) and t.grad_fn is None and name_of(t) is None]
    if not loose or case.replay.peers.size > 1:
        return None
    profile = Profile(case.replay, {name: ledger.gradients[name] for name in case.names})
    direction = profile.direction(profile.scaling(case.names, ledger.change(profile, case.names), ledger.cap))
    watcher = _Inputs(account.calls[-1])
    with suppress(ReplayError):
        ledger.rerun(direction, watcher)
    if all(i >= len(watcher.tensors) or torch.equal(watcher.tensors[i], call.tensors[i]) for i in loose):
        return None
    return Site(
        call.site.module, f"whatever took an input of {call.function.__name__} out of the graph", call.applied_at
    )

"""Faults that only the real run has: in a checkpoint's recomputation, or in compiled code."""

from collections.abc import Callable, Collection
from typing import Any

from gradguard.diagnosis.culprits import Blame, bisect_sites
from gradguard.measurement import Gap
from gradguard.methods.bench import Bench
from gradguard.methods.gaps import exact_gaps
from gradguard.replay.context import current
from gradguard.replay.plan import Observer, Plan
from gradguard.replay.standins import name_of
from gradguard.report import Site
from gradguard.tensors import tensors_in


def blame_run(bench: Bench, broken: dict[str, Gap], sound: Collection[str], blame: Blame) -> None:
    replay = bench.replay
    checkpoints = replay.peers.union(replay.recording.checkpoints)
    if checkpoints:
        plain = replay.run_unrecorded(Plan(backward=True)).gradients

        def spoils(sites: list[Site]) -> bool:
            recomputed = replay.run_unrecorded(Plan(backward=True, recomputed=sites.__contains__)).gradients
            gaps = exact_gaps({name: recomputed[name] for name in broken}, plain, replay.peers)
            return any(
                gap.distance.distance > broken[n].distance.distance / 20 > 0
                for n, gap in gaps.items()
                if gap.size > broken[n].error
            )

        for site in bisect_sites(checkpoints, spoils):
            blame.add([site])
    if blame.culprits:
        blame.notes.append(
            "Without the checkpoint the gradient is right. Look at use_reentrant, "
            "preserve_rng_state and state that the block changes."
        )
    elif replay.peers.any(replay.recording.compiled):
        blame.add(_compiled_regions(bench, broken, sound))
        blame.notes.append("The eager backward is right, and the compiled one is wrong.")
    else:
        blame.notes.append(
            "Running the same backward again gives the right gradient: "
            "look for a race, or for a hook set outside the step."
        )


class _Regions(Observer):
    """The compiled regions in the order they run, each with the parameters that it uses."""

    def __init__(self) -> None:
        self.parameters: dict[Site, set[str | None]] = {}

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        if region := current().locator.compiled_region():
            self.parameters.setdefault(region, set()).update(map(name_of, tensors_in((args, kwargs))))
        return run()


def _compiled_regions(bench: Bench, broken: Collection[str], sound: Collection[str]) -> list[Site]:
    """A fault spoils what ran before it: so it lies in the last region with a broken tensor, or just after it."""
    regions = _Regions()
    bench.replay.run_unrecorded(Plan(observer=regions))
    suspects: list[Site] = []
    cleared = False
    for site, names in regions.parameters.items():
        if names.intersection(broken) or not cleared:
            suspects = [site] if names.intersection(broken) else [*suspects, site]
            cleared = not names.isdisjoint(sound)
    return suspects

"""Whether a vector that begins constant is a shard: it is if it meets the result of one before any collective does."""

from collections.abc import Collection

from gradguard.replay.shards import GatherShards
from gradguard.replay.transfers import is_transfer
from gradguard.tape.tape import Call, Phase, Tape


def partners_of(tape: Tape, constants: Collection[str]) -> dict[str, list[str]] | None:
    """For each that is a vector, the weights behind what it is first combined with. None if the step may be a stage."""
    calls = list(tape.calls(Phase.FORWARD))
    if any(is_transfer(call.traits) for call in calls):
        return None
    names = list(dict.fromkeys(name for name, _ in tape.weights.values()))
    bits = {name: 1 << position for position, name in enumerate(names)}
    behind = {slot: bits[name] for slot, (name, _) in tape.weights.items()}
    vectors = {s: (n, view) for s, (n, view) in tape.weights.items() if n in constants and view.layout}
    alone = {slot: name for slot, (name, view) in vectors.items() if view.layout and len(view.layout.shape) == 1}
    found: dict[str, list[str]] = {}
    for call in calls:
        mask = 0
        for slot in () if _crosses_ranks(call) else call.needed:
            mask |= behind.get(slot, 0)
        behind.update(dict.fromkeys(call.made, mask))
        read = {alone[view.slot] for view in call.reads if view.slot in alone}
        if len(read) == 1 and (
            _is_gathering(call) or all(view.slot in alone or view.entries < 2 for view in call.reads)
        ):
            alone.update(dict.fromkeys(call.made, read.pop()))
        for view in (view for view in call.reads if alone.get(view.slot) in read - found.keys() and view.layout):
            if view.layout and view.layout.shape[-1:] != (1,):  # one number for each head may be its own, or not
                found[alone[view.slot]] = [name for name in names if mask & bits[name]]
    return found


def _is_gathering(call: Call) -> bool:
    return call.kernel is not None and call.kernel.function is GatherShards


def _crosses_ranks(call: Call) -> bool:
    return not _is_gathering(call) and (
        call.traits.collective or (call.kernel is not None and call.kernel.communicates)
    )

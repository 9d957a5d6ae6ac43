"""A node's balance needs the difference in its weight. A gathered one is made again then, and not kept until then."""

from gradguard.replay.shards import GatherShards
from gradguard.tape.tape import Call, Launch, Phase, Tape


class Regatherer:
    def __init__(self, tape: Tape) -> None:
        self._makers: dict[int, list[Call]] = {}
        """For each slot that comes of one gathering alone, all the calls that make such slots."""
        gatherings: dict[object, list[Call]] = {}
        for call in (call for call in tape.calls(Phase.FORWARD) if type(call.op) is not Launch):
            sources = {id(calls := self._makers.get(slot)): calls for slot in call.needed}
            if call.kernel is not None and call.kernel.function is GatherShards:
                calls = gatherings.setdefault(call.kernel, [])
            elif len(sources) != 1 or (calls := next(iter(sources.values()))) is None:
                continue
            calls.append(call)
            self._makers.update(dict.fromkeys(call.made, calls))

    def calls_for(self, slot: int) -> list[Call]:
        """Each gathering is given once."""
        calls = self._makers.get(slot, [])
        again, calls[:] = list(calls), []
        return again

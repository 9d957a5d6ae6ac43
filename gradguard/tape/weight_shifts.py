"""The weights' differences during one pass. They are made when they are read, so no copy of the whole model exists."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gradguard.replay.plan import Shift
from gradguard.tape.memory import Memory
from gradguard.tape.tape import Tape, View

MOST_KEPT = 4 << 20
"""Bytes that are kept for weights which are read again and again, as a recurrent cell's are."""
FREQUENT = 3


class WeightShifts:
    def __init__(self, tape: Tape, shift: Shift | None, wider: Mapping[torch.dtype, torch.dtype]) -> None:
        self._weights, self._shift, self._wider = tape.weights, shift, wider
        self._kept, self._room, self._reads = Memory({}), MOST_KEPT, dict[int, int]()

    def read(self, view: View) -> Tensor | None:
        """None if the weight does not move."""
        slot = view.slot
        if slot in self._kept.slots:
            return self._kept.read(view)
        if (block := self.fresh(slot)) is None:
            return None
        self._reads[slot] = self._reads.get(slot, 0) + 1
        if self._reads[slot] > FREQUENT and block.nbytes <= self._room:
            self._kept.slots[slot], self._room = block, self._room - block.nbytes
        return Memory({slot: block}).read(view)

    def fresh(self, slot: int) -> Tensor | None:
        """A block that the caller may overwrite."""
        name, view = self._weights.get(slot, ("", None))
        if view is None or view.layout is None or self._shift is None or not self._shift.moves(name):
            return None
        block = torch.zeros(view.layout.size, dtype=self._wider.get(view.dtype, view.dtype), device=view.device)
        self._shift.apply(name, Memory({slot: block}).read(view))
        return block

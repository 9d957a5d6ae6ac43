"""How far the weights have come since an earlier check."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard.constants import LONGEST_STREAK
from gradguard.guard.update.looks import Look, can_read
from gradguard.observation import Course, Entries, Idle, Movement, Observation, Sketches
from gradguard.tensors import EPSILON, is_coarse


class Courses:
    def __init__(self) -> None:
        self._highest: defaultdict[str, float] = defaultdict(float)
        self.begin({}, 0)

    def begin(self, weights: Mapping[str, Entries], step: int) -> None:
        self.start, self._step = weights, step
        self._rates: dict[str, tuple[float, float]] = {}
        self._pushed: dict[str, NDArray[np.bool_]] = {}
        self._wasted: set[str] = set()

    def update(self, given: Sketches, rates: Mapping[str, float]) -> None:
        for name, sketch in given.items():
            self._rates[name] = self._rates.get(name, (rates[name],))[0], rates[name]
            self._highest[name] = max(self._highest[name], rates[name])
            self._pushed[name] = sketch.entries != 0

    def is_due(self, step: int) -> bool:
        return step - self._step >= LONGEST_STREAK

    def note_wasted(self, names: Collection[str], step: int) -> Iterator[Observation]:
        """These lost a gradient while others were updated. That counts if it happens at both ends of the stretch."""
        if self.is_due(step) and (again := tuple(name for name in names if name in self._wasted)):
            yield Idle(again, are_held=True)
        self._wasted.update(names if 2 * (step - self._step) < LONGEST_STREAK else ())

    def is_still(self, name: str, weights: Mapping[str, Entries]) -> bool:
        return name not in self._rates and np.array_equal(self.start.get(name, ()), weights[name])

    def movement(
        self, tensors: Mapping[str, Tensor], weights: Mapping[str, Entries], optimizers: list[Any], step: int
    ) -> Movement:
        names = [
            name
            for name, pushed in self._pushed.items()
            if name in tensors and pushed.any() and len(self.start.get(name, ())) == len(weights[name]) == len(pushed)
        ]
        coarse = {name: tensors[name] for name in names if is_coarse(EPSILON[tensors[name].dtype])}
        exact = {name for optimizer in optimizers for name in _with_remainders(optimizer, coarse, weights)}
        courses = {
            name: Course(
                self.start[name][self._pushed[name]],
                weights[name][self._pushed[name]],
                self._rates[name],
                self._highest[name],
                EPSILON[tensors[name].dtype],
                name in exact,
            )
            for name in names
        }
        return Movement(courses, step - self._step)


def _with_remainders(optimizer: Any, tensors: Mapping[str, Tensor], weights: Mapping[str, Entries]) -> Iterator[str]:
    """An optimizer's state may hold a finer copy of each weight, or what rounding has left over from it."""
    slots: defaultdict[Any, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for key, value in getattr(optimizer, "state", {}).get(tensor, {}).items():
            if isinstance(value, Tensor) and value.shape == tensor.shape and can_read(value):
                slots[key][name] = value
    for slot in slots.values():
        sampled = Look(next(iter(slot.values())).device, {}, slot).read()[1]
        values, own = (np.concatenate([source[name] for name in slot]) for source in (sampled, weights))
        digit = max(EPSILON[tensors[name].dtype] for name in slot) * np.abs(own) + torch.finfo(torch.float16).tiny ** 2
        if (np.abs(values - own) <= digit).all() or ((np.abs(values) <= digit).all() and (values < 0).any()):
            yield from slot

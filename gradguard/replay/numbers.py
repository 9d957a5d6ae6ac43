"""Notice a number that leaves the graph to set a random draw, such as the rate of a series that stops at random.

The loss moves with such a number only because the draw is held, so its cut is no slip.
"""

import random
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from gradguard.replay.recording import CutSource


class Numbers:
    def __init__(self) -> None:
        self._sources: dict[float, CutSource] = {}

    def follow(self, number: float, source: CutSource, until: ExitStack) -> None:
        if number % 1 and not self._sources:
            for module in (np.random, random):
                for name, draw in list(vars(module).items()):
                    if isinstance(getattr(draw, "__self__", None), np.random.RandomState | random.Random):
                        until.callback(setattr, module, name, draw)
                        setattr(module, name, partial(self._draw, draw))
        if number % 1:  # a whole number could be anybody's
            self._sources[number] = source

    def see_draw(self, arguments: Iterable[Any]) -> None:
        for number in arguments:
            if type(number) is float and number in self._sources:
                self._sources[number].own = True

    def _draw(self, draw: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.see_draw((*args, *kwargs.values()))
        return draw(*args, **kwargs)

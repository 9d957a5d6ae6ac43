"""A NumPy function and its backward rule, made safe to call many times."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard.standalone.jacobians import from_numpy
from gradguard.step.generators import GlobalGenerators

Array = NDArray[np.float64]


class WrongShape(Exception):
    pass


class NumpyRule:
    """The user's two functions, with private copies of their arguments and the same random numbers on every call."""

    def __init__(self, fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any], x: Array) -> None:
        self._fn, self._vjp, self.x, self.generators = from_numpy(fn), vjp, x, GlobalGenerators(())
        out = self._forward(x)
        self.shape, self.epsilon = tuple(out.shape), torch.finfo(out.dtype).eps
        self.origin = out.double().numpy().ravel()
        if not self.origin.size:
            raise ValueError("the function's output is empty, so there is nothing to differentiate")

    def _forward(self, x: Array) -> Tensor:
        self.generators.restore()
        return self._fn(torch.from_numpy(np.array(x)))

    def forward(self, x: Array) -> Array:
        return self._forward(x).double().numpy().ravel()

    def backward(self, cotangent: Array, x: Array | None = None) -> Array:
        self.generators.restore()
        try:
            result = self._vjp(np.array(cotangent).reshape(self.shape), np.array(self.x if x is None else x))
        except (ValueError, IndexError) as error:
            if not any(word in str(error) for word in ("shape", "broadcast", "axis", "dimension")):
                raise
            raise WrongShape(f"wrong shape: the rule raised {type(error).__name__}: {str(error).strip()}") from error
        if result is None:
            raise WrongShape("wrong shape: the rule returned None")
        result = np.array(result, dtype=np.float64)
        if result.shape != self.x.shape:
            missing = ", so a sum over broadcast axes is missing or wrong" if self.is_broadcast(result.shape) else ""
            raise WrongShape(f"wrong shape: the rule returns {result.shape}, and x has {self.x.shape}{missing}")
        return result.ravel()

    def is_broadcast(self, shape: tuple[int, ...]) -> bool:
        """Whether x grows by broadcasting, into the output or into a result of ``shape``."""
        grows = self.origin.size > self.x.size
        return any(
            _broadcasts(self.x.shape, s) and np.prod(s) > self.x.size for s in (shape, self.shape if grows else ())
        )


def _broadcasts(small: tuple[int, ...], large: tuple[int, ...]) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))

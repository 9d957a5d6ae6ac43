"""Errors for inputs that cannot be checked."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradguard.tensors import EPSILON, real_entries

MOST_JACOBIAN_ENTRIES = 100_000_000


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, but got a {type(value).__name__}")


def require_differentiable(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but got a {type(tensor).__name__}")
    if tensor.dtype not in EPSILON:
        raise TypeError(f"{name} has dtype {tensor.dtype}, and integers have no gradient. Use a floating-point tensor.")
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty, so there is nothing to differentiate")
    if not real_entries(tensor.detach()).isfinite().all():
        raise ValueError(f"{name} holds non-finite values (NaN or infinity), where no derivative exists")


def require_scalar_loss(name: str, loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"{name} must return a tensor, but returned a {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"{name} must return a real scalar loss, but returned shape {tuple(loss.shape)} and dtype {loss.dtype}. "
            "Reduce it with .sum() or .mean(), or use check_function."
        )
    return loss


def as_real_array(name: str, value: Any) -> NDArray[np.floating[Any]]:
    """A private copy. Python's numbers and lists become float64, but an array of integers is taken for a mistake."""
    try:
        array = np.array(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a number or a rectangular array: {error}") from None
    if array.dtype.kind in "iu" and not isinstance(value, np.ndarray):
        array = array.astype(np.float64)
    if array.dtype.kind != "f":
        integers = ", and integers have no gradient" if array.dtype.kind in "iub" else ""
        raise TypeError(f"{name} has dtype {array.dtype}{integers}. Use real floating-point numbers.")
    require_differentiable(name, torch.from_numpy(array.astype(np.float64)))
    return array


def require_small_jacobian(outputs: int, inputs: int, cheaper: str) -> None:
    if outputs * inputs > MOST_JACOBIAN_ENTRIES:
        raise ValueError(
            f"a Jacobian of {outputs:,} outputs by {inputs:,} inputs would need "
            f"{outputs * inputs * 8 / 1e9:,.1f} GB of "
            f"memory in float64, and the limit is {MOST_JACOBIAN_ENTRIES:,} entries. {cheaper} needs no Jacobian."
        )

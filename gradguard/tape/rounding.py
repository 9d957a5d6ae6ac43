"""The formats that the real step rounds to, and an imitation of that rounding in a wider dtype."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import HUGE
from gradguard.tape.tape import Tape
from gradguard.tensors import EPSILON, is_coarse

Format = torch.dtype | str
"""A dtype, or ``"tf32"``."""

PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "addbmm", "_grouped_mm"), "matmul"),
    **dict.fromkeys(("convolution", "convolution_backward"), "conv"),
    **dict.fromkeys(("_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer"), "rnn"),
}
"""Operators that may use TF32 inside."""
_INSIDE_FLOAT32: dict[str, Format] = {"tf32": "tf32", "bf16": torch.bfloat16}


def epsilon(form: Format) -> float:
    return 2.0**-10 if isinstance(form, str) else EPSILON[form]


def format_of(operator: str, dtype: torch.dtype, device: torch.device) -> Format:
    """What this operator rounds its factors or its results to."""
    if dtype == torch.float32 and operator in PRODUCTS:
        return _INSIDE_FLOAT32.get(_torch.matmul_precision(device, PRODUCTS[operator]), dtype)
    return dtype


def note_format(tape: Tape, dtype: torch.dtype, form: Format) -> None:
    tape.epsilon = max(tape.epsilon, epsilon(form))
    tape.has_16_bits |= is_coarse(EPSILON[dtype])
    tape.rounds_float32 |= form != dtype


class Imitation:
    """Rounds on grids that are moved at random, so that each pass errs differently.

    With ``finely``, it imitates the rounding of the pass's own dtype instead of the real step's.
    """

    def __init__(self, seed: int, *, finely: bool = False) -> None:
        self._phases, self.finely = random.Random(seed), finely

    def of_arguments(self, form: Format) -> Callable[[Tensor], Tensor]:
        """In an error bar for the rule, equal values stay equal: a kernel may compare them."""
        seed = self._phases.getrandbits(48)
        return lambda value: (Imitation(seed, finely=True) if self.finely else self).round(value, form)

    def round(self, value: Tensor, form: Format) -> Tensor:
        if value.dtype not in EPSILON or value.layout != torch.strided or value.is_nested:
            return value
        if not isinstance(form, str) and form not in EPSILON:
            return value
        phase = self._phases.uniform(0.6, 0.95)
        moved = value * phase
        if self.finely:  # a result that has saturated to a round number would survive the grid below
            form, moved = value.dtype, moved.mul_(1 + self._phases.choice((-1, 1)) * EPSILON[value.dtype])
        if value.is_complex():
            coarse = moved.to(torch.complex64 if epsilon(form) > EPSILON[torch.float64] else value.dtype)
        elif isinstance(form, str):
            coarse = ((moved.float().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        else:
            coarse = moved.to(form.to_real())
        rounded = moved.copy_(coarse).div_(phase)
        # Masks stay equal to one another. On a device, asking whether there are any would make the host wait.
        has_none = rounded.is_cpu and rounded.norm() < HUGE
        return rounded if has_none else torch.where(rounded.abs() < HUGE, rounded, value)

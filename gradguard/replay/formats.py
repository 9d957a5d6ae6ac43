"""The formats that the real step rounds to, and an imitation of that rounding in a wider dtype."""

import random
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.tensors import EPSILON, is_strided, map_tensors

Format = torch.dtype | str
"""A dtype, or ``"tf32"``."""

PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "addbmm", "_grouped_mm"), "matmul"),
    **dict.fromkeys(("convolution", "convolution_backward"), "conv"),
    **dict.fromkeys(("_cudnn_rnn", "mkldnn_rnn_layer"), "rnn"),
}
"""Operators that round their inputs under autocast, and may use TF32 inside."""
_INSIDE_FLOAT32: dict[str, Format] = {"tf32": "tf32", "bf16": torch.bfloat16}


def epsilon(form: Format) -> float:
    return 2.0**-10 if isinstance(form, str) else EPSILON[form]


def product_format(device: torch.device, kind: str) -> Format:
    """What the factors of a float32 product of this kind are rounded to."""
    return _INSIDE_FLOAT32.get(_torch.matmul_precision(device, kind), torch.float32)


def format_of(operator: str, out: Tensor) -> Format:
    is_product = operator in PRODUCTS and out.dtype == torch.float32
    return product_format(out.device, PRODUCTS[operator]) if is_product else out.dtype


def _is_dense_float(value: Any) -> bool:
    return isinstance(value, Tensor) and is_strided(value) and value.is_floating_point()


class Formats:
    """The coarsest format in which each operator produced each shape."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Format] = {}
        self.used: set[Format] = set()
        self._read_in_float16: set[tuple[str, torch.Size]] = set()

    @property
    def coarsest(self) -> Format:
        return max(self.used, key=epsilon, default=torch.float32)

    @property
    def has_16_bits(self) -> bool:
        return not self.used.isdisjoint((torch.float16, torch.bfloat16))

    def note(self, operator: str, out: Tensor) -> None:
        self.used.add(form := format_of(operator, out))
        for key in (operator, (operator, out.shape)):
            if self._seen.setdefault(key, form) != form:
                self._seen[key] = max(form, self._seen[key], key=epsilon)

    def note_operand(self, operator: str, first: Any) -> None:
        if _is_dense_float(first) and first.dtype == torch.float16:
            self._read_in_float16.add((operator, first.shape))

    def may_underflow(self, operator: str, first: Any) -> bool:
        return _is_dense_float(first) and (operator, first.shape) in self._read_in_float16

    def of(self, operator: str, shape: torch.Size | None = None) -> Format:
        return self._seen.get((operator, shape)) or self._seen.get(operator) or self.coarsest


class Imitation:
    """Rounds on grids that are moved at random, so that each replay errs differently.

    With ``finely``, it imitates the rounding of the replay's own dtype instead of the real step's.
    """

    def __init__(self, formats: Formats, seed: int, *, finely: bool) -> None:
        self._formats, self._phases, self._finely = formats, random.Random(seed), finely

    def inputs(self, operator: str, args: Any) -> Any:
        """A wide replay never runs autograd's casts to float16, in which a gradient may underflow before it is read."""
        if operator in PRODUCTS:
            return map_tensors(lambda tensor: self.round(tensor, self._formats.of(operator)), args)
        if not args or self._finely or not self._formats.may_underflow(operator, first := args[0]):
            return args
        is_subnormal = first.abs() < torch.finfo(torch.float16).tiny
        return torch.where(is_subnormal, self.round(first, torch.float16), first), *args[1:]

    def results(self, operator: str, results: Any, asked: torch.dtype | None = None) -> Any:
        def rounded(out: Tensor) -> Tensor:
            return out if out.is_nested else self.round(out, asked or self._formats.of(operator, out.shape))

        return map_tensors(rounded, results)

    def round(self, value: Tensor, form: Format) -> Tensor:
        if value.dtype not in EPSILON or value.layout != torch.strided or value.is_neg():
            return value
        if not isinstance(form, str) and form not in EPSILON:
            return value
        if value.is_conj():  # down here, operators ignore the lazy flag
            return self.round(value.conj(), form).conj()
        if self._finely:  # a result that has saturated to a round number would survive the grid below
            form, value = value.dtype, value * (1 + self._phases.choice((-1, 1)) * EPSILON[value.dtype])
        phase = self._phases.uniform(0.6, 0.95)
        moved = value * phase
        if value.is_complex():
            coarse = moved.to(torch.complex64 if epsilon(form) > EPSILON[torch.float64] else value.dtype)
        elif isinstance(form, str):
            coarse = ((moved.float().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
        else:
            coarse = moved.to(form.to_real())
        rounded = moved.copy_(coarse).div_(phase)
        all_finite = rounded.is_cpu and rounded.sum().isfinite()  # elsewhere, asking would make the host wait
        return rounded if all_finite else torch.where(rounded.isfinite(), rounded, value)

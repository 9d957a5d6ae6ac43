"""Hand out addresses safely to code that is no kernel of its own, and so meets a replay's promoted tensors."""

from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.replay.plan import Run
from gradguard.replay.sources import Source
from gradguard.replay.standins import source_of
from gradguard.tensors import cast_as_laid_out, is_plain, same_bits


class Addresses:
    def __init__(self) -> None:
        self._lent: list[Tensor] = []
        """A stand-in that was built for one use must outlive the launch."""
        self._weights: dict[Source, tuple[Tensor, Tensor]] = {}

    def lend(self, func: Run, tensor: Tensor, apparent: torch.dtype, *, recording: bool) -> Any:
        """The memory is never smaller than the ``apparent`` dtype promises."""
        source = source_of(tensor)
        with _torch.unobserved():
            if is_plain(tensor) and (apparent.itemsize > tensor.element_size() or (source and source.rewritten)):
                self._lent.append(tensor := cast_as_laid_out(tensor.detach(), apparent))
            elif source is not None:
                self._lent.append(tensor)
                if recording and source not in self._weights:
                    self._weights[source] = tensor, tensor.detach().clone()
            return func(tensor)

    def adopt_rewritten_weights(self) -> None:
        """Later replays begin from the value that the forward consumed, and their launches write to a spare copy."""
        for source, (standin, before) in self._weights.items():
            if not same_bits(standin.detach(), before):
                source.values, source.rewritten = standin.detach().clone(), True

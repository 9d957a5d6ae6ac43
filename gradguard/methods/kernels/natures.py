"""Find the kernels that have no exact derivative to give: a staircase needs a surrogate, and a solver has a tolerance.

A continuous function is, on average, as steep nearby as it is over a long way. A staircase is flat at every point, and
rises all the same.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import AGREEMENT, COARSE_TARGET, DIRECTIONS, DRIFT, MARGIN, TARGET
from gradguard.errors import Abort, is_out_of_memory
from gradguard.methods.directions import Noise
from gradguard.methods.graph import is_dense
from gradguard.methods.kernels.trial import Trial, norm
from gradguard.methods.leniency import Nature
from gradguard.replay import formats
from gradguard.replay.blocks import keeping_everything
from gradguard.replay.context import current
from gradguard.replay.launcher import Launcher, backward_through
from gradguard.replay.plan import KernelWatch, Plan, Run
from gradguard.replay.recording import KernelCall
from gradguard.replay.replay import Replay, ReplayError
from gradguard.replay.traits import traits_of
from gradguard.report import Site
from gradguard.tensors import EPSILON, is_coarse, tensors_in


def learn_natures(replay: Replay, known: dict[Site, Nature], *, only_opaque: bool) -> None:
    """In one forward pass. A site stays unknown if its operands do not tell."""

    def is_unknown(kernel: KernelCall) -> bool:
        is_new = kernel.site is not None and kernel.site not in known and not kernel.habits.iterates
        return is_new and (kernel.opaque or not only_opaque)

    unknown = {kernel.site for kernel in replay.recording.kernels if is_unknown(kernel)}
    if replay.peers.any(bool(unknown)):
        finder = _Finder(is_unknown, Noise(replay.next_seed()), len(unknown) if replay.peers.size == 1 else inf)
        try:
            replay.run(Plan(watch=finder))
        except ReplayError:
            if not finder.is_done:
                raise
        known.update(replay.peers.union(finder.found.items()))


class _Finder(KernelWatch):
    def __init__(self, is_unknown: Callable[[KernelCall], bool], noise: Noise, enough: float) -> None:
        """It ends the replay once it has found ``enough`` sites."""
        self._is_unknown, self._noise, self._enough, self._sloped = is_unknown, noise, enough, set[Any]()
        self.found: dict[Site, Nature] = {}

    @property
    def is_done(self) -> bool:
        return len(self.found) >= self._enough

    def forward(self, kernel: KernelCall, run: Run, arguments: Any) -> Any:
        if kernel.site is not None and kernel.opaque and kernel.function in self._sloped and self._is_unknown(kernel):
            self.found.setdefault(kernel.site, Nature.SMOOTH)  # each layer's launch would tell the same
        if (
            kernel.site is not None
            and kernel.site not in self.found
            and self._is_unknown(kernel)
            and torch.is_grad_enabled()
        ):
            try:
                with current().native_kernel(), _torch.without_function_modes():
                    answer = self._try(Launcher(current(), kernel, run, arguments, is_dense), arguments)
            except Exception as error:  # a kernel need not take other values than its own
                if is_out_of_memory(error):
                    raise
                answer = Nature.SMOOTH
            self.found.update({} if answer is None else {kernel.site: answer})
            self._sloped.update([kernel.function] * (answer is Nature.SMOOTH))
        if self.is_done:
            raise Abort("seen enough")
        return run(*arguments[0], **arguments[1])

    def _try(self, launcher: Launcher, arguments: Any) -> Nature | None:
        operands = launcher.narrow(launcher.operands_in(arguments))
        launcher = launcher.finest(operands) if launcher.kernel.opaque else launcher.in_float32()
        trial, dtypes = Trial(launcher, launcher.narrow(operands), (), self._noise), _Dtypes(launcher.epsilon)
        with dtypes:
            leaves, _, outputs = launcher.traced(trial.operands, keeping_everything())
        cotangents = [trial.pattern(out) if out.requires_grad else None for out in outputs]
        if not any(out.requires_grad for out in outputs):
            return None
        here = _joined(outputs, cotangents)  # before a backward can overwrite them
        gradients = trial.gradients(backward_through(leaves, outputs, cotangents))
        ways = [_Way(trial, i, g, cotangents, here, dtypes.coarsest) for i, g in gradients.items() if g.any()]
        if not any(way.steepness for way in ways):
            return None
        if rises := [way.rise for way in ways if way.is_flat()]:
            return Nature.STAIRCASE if min(rises) > 0 else Nature.SMOOTH
        if is_coarse(dtypes.coarsest) or not launcher.kernel.opaque:  # it would have been seen to iterate
            return Nature.SMOOTH
        other = [None if cotangent is None else trial.pattern(cotangent) for cotangent in cotangents]
        both = [None if a is None or b is None else a + b for a, b in zip(cotangents, other, strict=True)]
        second, total = (trial.gradients(launcher.gradients(trial.operands, each)) for each in (other, both))
        defect = max(float(norm(g + second[i] - total[i]) / norm(g)) for i, g in gradients.items() if g.any())
        # Below float64 a kernel may round inside more coarsely than its dtypes show, which looks the same.
        return (
            Nature.SOLVER
            if (AGREEMENT if dtypes.coarsest <= EPSILON[torch.float64] else TARGET) < defect < COARSE_TARGET
            else Nature.SMOOTH
        )


class _Dtypes(_torch.DispatchMode):
    """A cast to 16 bits, or a product in TF32, is a staircase too, and no more than rounding."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.coarsest = epsilon

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = (formats.format_of(traits_of(func).name, out) for out in tensors_in(result) if out.dtype in EPSILON)
        self.coarsest = max([self.coarsest, *map(formats.epsilon, made)])
        return result


class _Way:
    """A move of one operand with the signs of its gradient."""

    def __init__(
        self, trial: Trial, index: int, gradient: Tensor, cotangents: list[Tensor | None], here: Tensor, epsilon: float
    ) -> None:
        self._trial, self._index, self._cotangents, self._here = trial, index, cotangents, here
        self._origin = _fine(trial.operands[index])
        size = float(norm(self._origin.nan_to_num(0, 0, 0))) / self._origin.numel() ** 0.5 or 1.0
        self._signs, self._epsilon = size * gradient.sign(), epsilon
        self._move = self._signs * _sets_no_scale(self._origin)
        weights = torch.cat([cotangent.flatten() for cotangent in cotangents if cotangent is not None])
        self.rise = self.steepness = 0.0
        for length in (0.5 * MARGIN**power for power in range(DIRECTIONS)):  # until it has crossed a step
            change = (self._at(self._origin + length * self._move) - self._at(self._origin - length * self._move)) / 2
            self._length, self.rise, self.steepness = (
                length,
                float((weights * change).sum()),
                float(norm(change)) / length,
            )
            if self.steepness:
                break
        # A short step has to stand clear of the rounding of both the operand and the outputs.
        self._step = MARGIN * (epsilon if is_coarse(epsilon) else MARGIN * EPSILON[torch.float32])
        self._step *= max(1.0, float(norm(here)) / (self.steepness or inf))

    def is_flat(self) -> bool:
        return bool(self.steepness) and all(slope < COARSE_TARGET / 2 * self.steepness for slope in self._slopes())

    def _slopes(self) -> Iterator[float]:
        """Where it stands, here and there along the way, and close to zero, where a saturated function is steep."""
        yield self._slope(self._origin, 1.0)
        for _ in range(2):
            yield self._slope(
                self._origin + self._length * self._move * (DRIFT * self._trial.pattern(self._move)).frac(), 1.0
            )
        yield self._slope(self._origin / DRIFT**2, 1 / DRIFT**2)

    def _slope(self, point: Tensor, scale: float) -> float:
        """Only outputs count that change twice as much over twice the step. The others have jumped."""
        step, move = self._step * scale, self._signs * _sets_no_scale(point)
        here = self._here if point is self._origin else self._at(point)
        near, far = (self._at(point + times * step * move) for times in (1, 2))
        change = near - here
        is_smooth = (far - near - change).abs() <= change.abs() / 2
        has_jumped = ~is_smooth & ((far - here).abs() > MARGIN * self._epsilon * here.abs())
        if scale == 1 and has_jumped.float().mean() > 0.5:
            return inf  # a staircase jumps only here and there
        return float(norm(change * is_smooth)) / step

    def _at(self, values: Tensor) -> Tensor:
        operands = [values if i == self._index else operand for i, operand in enumerate(self._trial.operands)]
        return _joined(self._trial.launcher.outputs(operands), self._cotangents)


def _joined(outputs: list[Tensor], cotangents: list[Tensor | None]) -> Tensor:
    pairs = zip(outputs, cotangents, strict=True)
    return torch.cat([_fine(out.detach()).nan_to_num(0, 0, 0).flatten() for out, weight in pairs if weight is not None])


def _fine(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sets_no_scale(values: Tensor) -> Tensor:
    """A quantiser's grid may follow the largest entry of each group, which is never one between its neighbours."""
    between = torch.ones_like(values, dtype=torch.bool)
    for form in (values, values.abs()) if values.dim() else ():
        between &= (form - form.roll(1, -1)) * (form - form.roll(-1, -1)) < 0
    return between if between.sum() >= MARGIN else torch.ones_like(between)

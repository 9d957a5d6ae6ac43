"""One backward pass in the step's own dtypes, which stops at each chosen kernel to measure it alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.constants import KERNEL_TARGET, KERNEL_TOLERANCE
from gradguard.errors import is_out_of_memory
from gradguard.measurement import FINE, Gap, Measurement, Probe, Question, Standard, Weight
from gradguard.methods.bench import Bench
from gradguard.methods.directions import Noise
from gradguard.methods.graph import is_dense
from gradguard.methods.kernels import slopes, twins
from gradguard.methods.kernels.trial import Answer, Trial
from gradguard.replay.blocks import Saved
from gradguard.replay.context import current
from gradguard.replay.launcher import Launcher
from gradguard.replay.plan import KernelWatch, Plan, Run, discard
from gradguard.replay.recording import KernelCall, parameters_behind
from gradguard.report import Site
from gradguard.tensors import cast_as_laid_out, is_coarse, tensors_in, to_floats

IN_16_BITS = Standard(KERNEL_TOLERANCE, KERNEL_TARGET)
Measure = Callable[[Trial], dict[int, Answer]]


def quickly(bench: Bench, question: Question) -> Iterator[Measurement]:
    """At a few launches for each, and with no wait for the device."""
    bench.record_backward(leanly=True)
    bench.study_kernels(only_opaque=True)
    question = replace(question, kernels=tuple(bench.kernels_to_visit()))
    yield from _visit(bench, question, twins.quickly, slopes.quickly, Weight.GLANCE)


def with_curvature(bench: Bench, question: Question) -> Iterator[Measurement]:
    yield from _visit(bench, question, twins.quickly, partial(slopes.quickly, curved=True), Weight.GLANCE)


def carefully(bench: Bench, question: Question) -> Iterator[Measurement]:
    yield from _visit(bench, question, twins.carefully, slopes.carefully, Weight.PROOF)


def _visit(bench: Bench, question: Question, twin: Measure, rule: Measure, weight: Weight) -> Iterator[Measurement]:
    replay = bench.replay
    indexes = {kernel: index for index, kernel in enumerate(replay.recording.kernels) if index in question.kernels}
    visitor = _Visitor(bench, set(indexes), twin, rule)
    blocks = bench.blocks_repeat or replay.is_sharded
    replay.run(Plan(backward=True, fold=discard, modules_are_blocks=blocks, watch=visitor))
    figures = iter(to_floats(figure for found in visitor.found for figure in found.answer.figures))
    measurements = []
    for found in visitor.found:
        gap: Gap | None = found.answer.gap(*(next(figures) for _ in found.answer.figures))
        if gap is not None:
            behind, index = tuple(name for name in bench.names if name in found.behind), indexes[found.kernel]
            asked = replace(question, tensors=behind, sites=(found.site,), kernels=(index,))
            label = f"{found.label} in call {index} on rank {replay.peers.rank}"
            measurements.append(Measurement(asked, {label: gap}, Probe.APART, weight, found.standard))
    yield from chain.from_iterable(replay.peers.gather(measurements))  # so that all ranks go on alike


@dataclass(frozen=True)
class _Found:
    kernel: KernelCall
    site: Site
    label: str
    behind: set[str]
    standard: Standard
    answer: Answer


class _Visitor(KernelWatch):
    def __init__(self, bench: Bench, chosen: set[KernelCall], twin: Measure, rule: Measure) -> None:
        self._bench, self._chosen, self._twin, self._rule = bench, chosen, twin, rule
        self._noise = Noise(bench.replay.next_seed())
        self._met: set[KernelCall] = set()
        self.found: list[_Found] = []

    def forward(self, kernel: KernelCall, run: Run, arguments: Any) -> Any:
        context, (args, kwargs) = current(), arguments
        if kernel not in self._chosen or context.blocks is None or context.in_backward or not torch.is_grad_enabled():
            return run(*args, **kwargs)
        with _torch.unobserved():
            launcher = Launcher(context, kernel, run, arguments, is_dense)
            operands = launcher.operands_in(arguments)
            origins = [operand.grad_fn or operand for operand in operands]
            copies = [t.detach() if context.journal.is_old(t) else t.detach().clone() for t in operands]
        saved, result = [context.blocks.keep(copy) for copy in copies], run(*args, **kwargs)
        if kernel not in self._met and all(map(is_dense, operands)):  # and not a block that runs again
            self._met.add(kernel)
            self._follow(launcher, saved, origins, tensors_in(result))
        return result

    def _follow(self, launcher: Launcher, saved: list[Saved], origins: list[Any], outputs: list[Tensor]) -> None:
        context, function = launcher.context, launcher.kernel.function
        site, applied_at = context.locator.function_site(function), context.locator.here("").location
        with _torch.unobserved():
            nodes = {out.grad_fn for out in outputs if out.grad_fn is not None}
            places = [out.output_nr if out.grad_fn else None for out in outputs]
        if self._bench.allows(site, function, applied_at):
            self._bench.allowed_kernels.add(launcher.kernel)
            return

        def visit(received: tuple[Tensor | None, ...]) -> None:
            assert context.blocks is not None
            operands = [context.blocks.fetch(item) for item in saved]
            saved.clear()
            with context.native_kernel(), _torch.without_function_modes():
                given = [None if place is None else received[place] for place in places]
                cotangents = [None if grad is None else cast_as_laid_out(grad, grad.dtype) for grad in given]
                for label, standard, answers in self._measure(Trial(launcher, operands, cotangents, self._noise)):
                    self.found += [
                        _Found(launcher.kernel, site, f"{label} {i}", parameters_behind([origins[i]]), standard, answer)
                        for i, answer in answers.items()
                    ]

        if len(nodes) == 1 and (node := nodes.pop()).name() != "CopySlices":
            context.hooks.enter_context(node.register_prehook(visit))

    def _measure(self, trial: Trial) -> Iterator[tuple[str, Standard, dict[int, Answer]]]:
        """A kernel's own dtype against float32 where it takes that, and its rule where nothing else will test it."""
        launcher = trial.launcher
        finest = launcher.finest(trial.operands) if launcher.kernel.opaque else launcher.in_float32()
        try:
            if is_coarse(launcher.epsilon) and finest is not launcher:
                yield "dtype", IN_16_BITS, self._twin(trial)
            if is_coarse(finest.epsilon):
                yield "rule", IN_16_BITS, self._rule(trial if finest is launcher else trial.through(finest))
            elif launcher.kernel.is_noisy:
                yield "rule", FINE, self._rule(trial.through(finest))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if launcher.kernel.opaque:  # other code is covered by the reference backward
                yield "rule", IN_16_BITS, trial.unanswered()

"""One pass along one direction: the slope of the loss, what the tape's backward predicts, and where they part."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import nan

import torch
from torch import Tensor

from gradguard.measure.bench import Bench
from gradguard.measure.directions import Direction, RandomPart
from gradguard.measure.groups import Group
from gradguard.measure.regathering import Regatherer
from gradguard.measurement import Kind
from gradguard.report import Site
from gradguard.tape.differences import Step
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.patterns import Noise
from gradguard.tape.rounding import Imitation
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Arrival, Call, Flow, Kernel, Phase, Tape, View
from gradguard.tensors import real_entries, to_floats


@dataclass(frozen=True)
class Excuse:
    """A group whose backward is taken at its word, so that everything around it can still be tested."""

    kind: Kind
    operands: frozenset[int] | None = None
    """The slots that it is excused for. None means all."""


@dataclass(frozen=True)
class Reference:
    """Which function of the parameters the loss is taken to be."""

    dtype: torch.dtype | None
    held: frozenset[Site] = frozenset()
    excuses: Mapping[Group, Excuse] = field(default_factory=dict)
    made_up: frozenset[Site] = frozenset()
    """The exits whose gradient a kernel puts back."""
    free_branches: bool = False
    stride: float = 1.0
    """Scales the long steps of kernels that do not run in float64."""
    is_careful: bool = False
    """For readings that may accuse."""
    one_sided: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Reading:
    """All but the loss is in the scale of the gradient under test. Slopes are summed over the ranks."""

    loss: float
    slope: float
    """With what is excused counted as part of the loss."""
    predicted: float = nan
    """By the tape's backward pass."""
    imbalances: Mapping[Group, float] = field(default_factory=dict)
    """What is not excused of each."""
    sent: Mapping[tuple[Group, int], float] = field(default_factory=dict)
    """What each group predicts of the difference in each of its operands."""
    norms: Mapping[str, float] = field(default_factory=dict)
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    dots: Mapping[str, float] = field(default_factory=dict)
    """Each tensor's part of the prediction, on this rank."""

    @property
    def misfit(self) -> float:
        return self.slope - self.predicted


def slope_along(bench: Bench, reference: Reference, direction: Direction) -> Reading:
    """Without an excuse, that takes no backward pass."""
    return sweep(bench, reference, direction, backward=bench.peers.any(bool(reference.excuses)))


def sweep(
    bench: Bench,
    reference: Reference,
    direction: Direction,
    groups: Collection[Group] = (),
    *,
    backward: bool = True,
    disturbed: bool = False,
    redraws: Mapping[int, tuple[View, Tensor]] | None = None,
    pushes: Mapping[int, Callable[[], tuple[View, Tensor]]] = {},
    keeps_gradients: bool = False,
) -> Reading:
    """A ``disturbed`` pass takes other steps and rounds otherwise, so its distance from a plain one is an error bar.

    With ``redraws`` it draws afresh, and keeps these values all the same. ``pushes`` move slots beside the weights.
    """
    ledger = _Ledger(bench, reference, direction, {*groups, *reference.excuses}, keeps_gradients=keeps_gradients)
    ratio = -0.4 if disturbed else 1.0  # backwards, so that right on a kink it takes the other side
    terms = Pass(
        reference.dtype,
        imitation=Imitation(bench.replay.next_seed(), finely=True) if disturbed else None,
        free_branches=reference.free_branches,
        redraws=redraws is not None,
        pinned=redraws or {},
        shift=direction,
        step=Step(direction.short_step / ratio, reference.stride * ratio, reference.is_careful or direction.is_slight),
        one_sided=reference.one_sided,
        doubted={number for group in groups if disturbed for number in group.nodes},
        held=reference.held,
        held_operands=ledger.held_operands(),
        added={**pushes, **ledger.perturbations},
    )
    bench.run(ledger.steps(backward=backward), terms, is_frugal=backward)
    return ledger.reading()


def arrivals(
    tape: Tape, names: Collection[str], take: Callable[[str, Tensor], object]
) -> Callable[[Arrival], Tap | None]:
    """Taps that hand each of these gradients to ``take`` once it is whole."""
    last = {step.name: step for step in tape.steps if type(step) is Arrival}
    parts: dict[str, Tensor] = {}

    def arrive(step: Arrival, evaluation: Evaluation) -> None:
        gradient = evaluation.value(step.gradient)
        parts[step.name] = parts[step.name] + gradient if step.name in parts else gradient
        if step is last[step.name]:
            take(step.name, parts.pop(step.name))
        else:
            parts[step.name] = parts[step.name].clone()

    return lambda step: Tap(partial(arrive, step), [step.gradient]) if step.name in names else None


class _Ledger:
    """The figures stay on the device until the pass has ended."""

    def __init__(
        self, bench: Bench, reference: Reference, direction: Direction, groups: set[Group], *, keeps_gradients: bool
    ) -> None:
        self._bench, self._tape, self._excuses, self._direction = bench, bench.tape, reference.excuses, direction
        self._groups, self._keeps_gradients = groups, keeps_gradients
        self._figures: list[tuple[Tensor, Callable[[float], object]]] = []
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._imbalances, self._excused = dict.fromkeys(groups, 0.0), defaultdict[Group, float](float)
        self._sent: defaultdict[tuple[Group, int], float] = defaultdict(float)
        self._squares, self._dots = dict[str, float](), dict[str, float]()
        self._gradients: dict[str, Tensor] = {}
        self._latest: tuple[object, Tensor] | None = None
        self._seed = hash(tuple(abs(part.step) for part in direction.parts.values()))
        self.perturbations = dict(self._perturbations())

    def held_operands(self) -> dict[Kernel, Collection[int]]:
        held: dict[Kernel, Collection[int]] = {}
        for group, excuse in self._excuses.items():
            if (kernel := group.kernel) is not None and (excuse.operands is not None or kernel.opaque):
                held[kernel] = {view.slot for view in kernel.operands} if excuse.operands is None else excuse.operands
        return held

    def _perturbations(self) -> Iterator[tuple[int, Callable[[], tuple[View, Tensor]]]]:
        """An excused forward may be flat. Its outputs move on their own, or nothing would test what comes after it."""
        outputs = []
        for group in self._bench.groups.after(self._direction.parts, self._excuses) if self._excuses else ():
            given = {view.slot for view in group.kernel.operands} if group.kernel else ()
            for number in group.nodes:
                for position, arriving in self._tape.nodes[number].arriving.items():
                    view = self._tape.edges.get((number, position))
                    if view is not None and view.slot not in given and not view.dtype.is_complex:
                        outputs.append((view, arriving))
        noise = Noise(self._seed % (1 << 48)) if outputs else None
        for view, arriving in outputs:
            assert noise is not None
            yield view.slot, partial(self._perturbation, view, RandomPart(noise, 1.0), arriving)

    def _perturbation(self, view: View, part: RandomPart, arriving: Tensor) -> tuple[View, Tensor]:
        """Random, except that it changes the loss by just as much as each tensor does."""
        assert view.layout is not None
        row, inverse = torch.zeros_like(arriving), (1 / arriving.norm()).nan_to_num(0, 0, 0)
        part.add_to(row, 1.0)
        along = arriving * inverse
        row = (row + (1 - row.dot(along)) * along) * (self._direction.change * inverse)
        return view, self._tape.projection.spread(row, view.entries).view(view.layout.shape)

    def steps(self, *, backward: bool) -> Iterator[Call | Tap]:
        loss, names = self._tape.loss, self._bench.names if self._keeps_gradients else self._direction.parts
        assert loss is not None
        arrival, has_read_loss = arrivals(self._tape, names, self._take_gradient), False
        gathers = backward and self._bench.peers.size > 1 and self._bench.peers.any(bool(self._groups))
        regatherer = Regatherer(self._tape) if gathers else None
        for step in self._tape.steps if backward else self._tape.calls(Phase.FORWARD):
            if not has_read_loss and not (type(step) is Call and step.phase is Phase.FORWARD):
                has_read_loss = True
                yield Tap(self._take_loss, [loss], [loss])
            if regatherer is not None and type(step) is Flow and step.edge in self._tape.edges:
                yield from regatherer.calls_for(self._tape.edges[step.edge].slot)
            if type(step) is Call:
                yield step
            elif type(step) is Flow and self._groups:
                if shares := [share for share in self._bench.groups.shares(step) if share[0] in self._groups]:
                    yield Tap(partial(self._post, step, shares), [step.gradient], [self._tape.edges[step.edge]])
            elif type(step) is Arrival:
                if step.inside is not None and self._bench.groups.of_node[step.inside] in self._groups:
                    yield Tap(partial(self._post_arrival, step), [step.gradient])
                yield from filter(None, [arrival(step)])
        if not has_read_loss:
            yield Tap(self._take_loss, [loss], [loss])

    def _note(self, figure: Tensor, *accounts: tuple[dict, object, float]) -> None:  # type: ignore[type-arg]
        self._figures.append((figure, partial(_enter, accounts)))

    def _take_loss(self, evaluation: Evaluation) -> None:
        assert self._tape.loss is not None
        self._note(evaluation.value(self._tape.loss).sum(), (self._totals, "loss", 1))
        if (difference := evaluation.difference(self._tape.loss)) is not None:
            self._note(difference.sum(), (self._totals, "slope", self._bench.replay.scale))

    def _take_gradient(self, name: str, gradient: Tensor) -> None:
        entries = real_entries(gradient)
        self._note(torch.linalg.vector_norm(entries), (self._squares, name, 1))
        if name in self._direction.parts:
            self._note(self._direction.parts[name].dot(entries), (self._totals, "predicted", 1), (self._dots, name, 1))
        if self._keeps_gradients:
            self._gradients[name] = gradient.clone()

    def _post_arrival(self, step: Arrival, evaluation: Evaluation) -> None:
        """A backward has sent this gradient with a pass of its own."""
        if step.name in self._direction.parts and step.inside is not None:
            product = self._direction.parts[step.name].dot(real_entries(evaluation.value(step.gradient)))
            self._note(
                product, (self._imbalances, self._bench.groups.of_node[step.inside], -self._direction.gain(step.name))
            )

    def _post(self, flow: Flow, shares: list[tuple[Group, int]], evaluation: Evaluation) -> None:
        view, key = self._tape.edges[flow.edge], (flow.edge, flow.gradient.slot, flow.gradient.layout)
        gradient = evaluation.value(flow.gradient)
        if self._latest is None or self._latest[0] != key:  # mostly a node receives what the last one has sent
            if (difference := evaluation.difference(view)) is None:
                return
            self._latest = key, _product(gradient, difference)
        accounts: list[tuple[dict, object, float]] = [(self._imbalances, group, sign) for group, sign in shares]  # type: ignore[type-arg]
        for group, sign in shares:
            operands = self._excuses[group].operands if group in self._excuses else None
            if sign < 0:
                accounts.append((self._sent, (group, view.slot), 1))
                accounts += [(self._excused, group, -1)] * (view.slot in (operands or ()))
            elif operands is not None and view.slot in self.perturbations:
                self._note(_product(gradient, self.perturbations[view.slot]()[1]), (self._excused, group, 1))
        self._note(self._latest[1], *accounts)

    def reading(self) -> Reading:
        figures = (figure.detach().to(self._bench.widest) for figure, _ in self._figures)
        for value, (_, enter) in zip(to_floats(figures), self._figures, strict=True):
            enter(value)
        self._figures.clear()
        for group, excuse in self._excuses.items():
            self._excused[group] = self._imbalances[group] if excuse.operands is None else self._excused[group]
        names, totals = list(self._direction.parts), self._totals
        places = {group: place for place, group in enumerate(self._bench.groups.all)} if self._excused else {}
        excused = {places.get(group, -1): size for group, size in self._excused.items()}
        local = [totals["slope"] - self._direction.convention.share_of(excused, self._bench.peers), totals["predicted"]]
        slope, predicted, *squares = self._bench.peers.sum([*local, *(self._squares.get(n, 0.0) ** 2 for n in names)])
        remaining = {group: size - self._excused[group] for group, size in self._imbalances.items()}
        norms = {name: square**0.5 for name, square in zip(names, squares, strict=True)}
        return Reading(totals["loss"], slope, predicted, remaining, self._sent, norms, self._gradients, self._dots)


def _enter(accounts: tuple[tuple[dict, object, float], ...], value: float) -> None:  # type: ignore[type-arg]
    for book, key, factor in accounts:
        book[key] = book.get(key, 0.0) + factor * value


def _product(gradient: Tensor, difference: Tensor) -> Tensor:
    """A masked entry has no gradient, and may have any difference."""
    if gradient.layout is torch.strided and not (gradient.is_complex() or difference.is_complex()):
        return (gradient * difference).nansum()
    return (real_entries(gradient) * real_entries(difference)).nansum()

"""Evidence on the tape that a node is a solver or an estimator."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from gradguard.constants import DRIFT, MARGIN, SEARCH
from gradguard.measure.bench import Bench
from gradguard.measure.groups import Group
from gradguard.replay.replay import ReplayError
from gradguard.tape.evaluate import Evaluation, Pass
from gradguard.tape.rules.linear import LINEAR
from gradguard.tape.schedule import Tap
from gradguard.tape.tape import Call, Kernel, Launch, Phase, View
from gradguard.tensors import EPSILON, real_entries, to_floats

FEWEST_ROUNDS, MOST_LINES = 4, 32
SETTLED = 0.25
"""An iterate has settled once it changes by no more than this share of its largest change."""
SMALL_STEP = 0.5
"""An integrator's state changes by less than this share in each round."""


@dataclass(frozen=True)
class Iteration:
    explains: float
    """The gap that the error which it has left could cause."""
    steps_on: bool = False
    """Both its forward and its backward advance a state in small steps, as integrators do. Their error is not known."""


def may_search(kernel: Kernel | None) -> bool:
    """For a root, or for the size of its own steps."""
    return kernel is not None and kernel.branches >= SEARCH and not kernel.opaque


def iterations_of(bench: Bench, groups: list[Group]) -> dict[Group, Iteration]:
    runs = {group: list(_runs(bench, _calls_of(bench, group))) for group in groups}
    try:
        changes = _changes(bench, [run for each in runs.values() for run in each])
    except ReplayError:  # the operators of an opaque kernel may not be enough to repeat it
        return {}
    found, epsilon = {}, min(bench.epsilon, EPSILON[torch.float32])
    for group, each in runs.items():
        explains = max((_explained(run, changes[id(run)], epsilon) for run in each), default=0.0)
        stepping = {run[0].phase for run in each if _steps_on(changes[id(run)])}
        if explains or len(stepping) > 1:
            found[group] = Iteration(explains, steps_on=len(stepping) > 1)
    return found


def _calls_of(bench: Bench, group: Group) -> list[Call]:
    """Its own, and those outside the graph whose results it is handed. A hook may make up for any of those."""
    kernel, calls = group.kernel, [call for call in bench.tape.calls() if call.line and type(call.op) is not Launch]
    wanted, found = {view.slot for view in kernel.operands} if kernel else set(), []
    for call in reversed(calls):
        is_outside = call.kernel is None and call.phase is Phase.FORWARD
        if is_outside and (kernel is None or not wanted.isdisjoint(call.made)):
            wanted.update(call.needed)
            found.append(call)
        elif call.kernel is kernel if kernel else call.site in group.sites:
            found.append(call)
    return found[::-1]


def _runs(bench: Bench, calls: list[Call]) -> Iterator[list[Call]]:
    """Rounds of one instruction, each of which feeds the last one's result back and takes in no new data.

    A loop over chunks or experts only adds to its result. One along a sequence reads a new slice in each round.
    """
    counts = Counter(_key(call) for call in calls if _result(call))
    made = {slot for call in calls for slot in call.made}.union(bench.tape.made_in_step)
    for key, count in counts.most_common(MOST_LINES):
        if count < FEWEST_ROUNDS:
            break
        fed_back: dict[int, bool] = {}
        """The slots that depend on the latest round, and whether they do by more than a sum."""
        run, data, fresh, is_fresh = list[Call](), set[Hashable](), 0, False
        for call in calls:
            reached = [
                fed_back[view.slot] or not _only_adds(call, view) for view in call.reads if view.slot in fed_back
            ]
            read = {(view.slot, view.layout) for view in call.reads if view.slot not in made and view.entries > 1}
            is_fresh, data = is_fresh or not read <= data, data | read
            if _key(call) == key and (result := _result(call)):
                if not (any(reached) and run and result.entries == _result(run[-1]).entries):  # type: ignore[union-attr]
                    yield from [run] * (len(run) >= FEWEST_ROUNDS and 2 * fresh < len(run))
                    run, fresh, is_fresh = [], 0, False
                run, fresh, is_fresh = [*run, call], fresh + (is_fresh and len(run) > 1), False
                fed_back = dict.fromkeys(call.made, False)
            elif reached:
                fed_back.update(dict.fromkeys(call.made, any(reached)))
        yield from [run] * (len(run) >= FEWEST_ROUNDS and 2 * fresh < len(run))


def _key(call: Call) -> Hashable:
    return call.line, call.traits.name, call.phase


def _result(call: Call) -> View | None:
    return next((view for view in call.results if view and view.layout and view.dtype in EPSILON), None)


def _only_adds(call: Call, view: View) -> bool:
    linearity = LINEAR.get(call.traits.stem)
    return linearity is not None and not any(call.args[i] is view for i in linearity.factors)


def _changes(bench: Bench, runs: list[list[Call]]) -> dict[int, list[tuple[float, float]]]:
    """For each round but the first of each run, how far the iterate has moved, and its size."""
    latest: dict[int, Tensor] = {}
    figures: dict[int, list[Tensor]] = {id(run): [] for run in runs}

    def take(key: int, view: View, evaluation: Evaluation) -> None:
        values = real_entries(evaluation.value(view)).nan_to_num(0, 0, 0)
        figures[key] += [(values - latest[key]).norm(), values.norm()] if key in latest else []
        latest[key] = values

    taps = {
        id(call): Tap(partial(take, id(run), view), [view]) for run in runs for call in run if (view := _result(call))
    }
    if runs:
        # In 16 bits an iterate stalls. Gaps are measured in the wider dtype, where it is still moving.
        terms = Pass(bench.wide if bench.is_coarse else None)
        bench.run((step for call in bench.tape.calls() for step in (call, taps.get(id(call))) if step), terms)
    return {key: list(zip(*[iter(to_floats(each))] * 2, strict=True)) for key, each in figures.items()}


def _explained(run: list[Call], rounds: list[tuple[float, float]], epsilon: float) -> float:
    """Zero unless the iterate settles, and stops short of full precision."""
    size, changes = max(size for _, size in rounds), [change for change, _ in rounds]
    last, largest, own = changes[-1], max(changes), min(epsilon, EPSILON[_result(run[0]).dtype])  # type: ignore[union-attr]
    if not DRIFT * own * size < last <= SETTLED * largest:
        return 0.0
    ratio = (last / largest) ** (1 / (len(changes) - 1 - changes.index(largest)))
    # The derivative of an iterate lags behind the iterate itself, by about the number of rounds.
    return float(max(MARGIN, len(run)) * last / size * ratio / (1 - ratio))


def _steps_on(rounds: list[tuple[float, float]]) -> bool:
    small = [DRIFT * EPSILON[torch.float32] * size < change < SMALL_STEP * size for change, size in rounds]
    return len(rounds) >= SEARCH and sum(small) >= 0.75 * len(rounds)


def draws_probes(bench: Bench, group: Group) -> bool:
    """Whether it reduces over draws of both signs. A mask has one sign, and an exact derivative once it is held."""
    kernel, noise, probes = group.kernel, set[int](), list[tuple[Call, View]]()
    outputs = min((view.entries for view in kernel.outputs if view), default=0) if kernel else 0
    for call in bench.tape.calls() if outputs else ():
        floats = [view for view in call.reads if view.slot >= 0 and (view.dtype in EPSILON or view.slot in noise)]
        if (call.traits.seeded and call.rule and call.rule.is_constant) or (
            floats and all(v.slot in noise for v in floats)
        ):
            noise.update(call.made)
        elif call.kernel is kernel and type(call.op) is not Launch:
            probes += [(call, view) for view in floats if view.slot in noise and view.entries > 2 * outputs]
    signs, sizes = list[Tensor](), list[int]()

    def take(view: View, evaluation: Evaluation) -> None:
        signs.append((evaluation.value(view) < 0).float().mean())
        sizes.append(view.entries)

    taps = {id(call): Tap(partial(take, view), [view]) for call, view in probes[:MOST_LINES]}
    if taps:
        bench.run((step for call in bench.tape.calls() for step in (taps.get(id(call)), call) if step), Pass())
    shares = zip(to_floats(signs), sizes, strict=True)
    return any(abs(share - 0.5) < min(0.25 + size**-0.5, 0.5) for share, size in shares)

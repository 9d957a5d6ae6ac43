"""Problems with how the weights move."""

from collections.abc import Iterator

import numpy as np

from gradguard.constants import LONGEST_STREAK, MARGIN
from gradguard.message import count, some_of
from gradguard.observation import Course, Frozen, Idle, Movement, Skips
from gradguard.report import Problem
from gradguard.tensors import is_coarse

TAIL = 1 / 8
"""The share of a run for which a rate that has decayed may move nothing."""


def in_movement(seen: Movement) -> Iterator[Problem]:
    steady = {name: course for name, course in seen.courses.items() if _is_steady(course)}
    still = {name: course for name, course in seen.courses.items() if np.array_equal(course.before, course.after)}
    stuck = {name: course for name, course in still.items() if not (course.has_remainder or _moved(course).any())}
    are_all_still = len(still) == len(seen.courses) and not seen.anything_moves
    if names := [name for name, course in still.items() if not any(course.rates[1:])]:
        cause = "the learning rate is zero. Look at the scheduler, and at the counter that a warm-up reads."
    elif names := _rounded_away({n: c for n, c in steady.items() if is_coarse(c.epsilon) and not c.has_remainder}):
        cause = (
            "the weights are in 16 bits, where so small an update is rounded away. "
            "Keep them in float32 under mixed precision, or use an optimizer with stochastic rounding."
        )
    elif names := [n for n in still if are_all_still and n in steady and not still[n].has_remainder]:
        cause = "no weight moves at all. Look at the learning rate, and for code that puts the weights back."
    elif names := [name for name, course in stuck.items() if _is_owed_a_move(course)]:
        cause = (
            "they have a gradient and a learning rate, and the optimizer's step leaves them as they are. "
            "Look for a step that writes to a copy, as reshape() or contiguous() makes of a transposed weight."
        )
    elif names := [n for n, c in stuck.items() if seen.still_for > TAIL * seen.run_length and _has_decayed(c)]:
        cause = (
            f"the learning rate has decayed to {stuck[names[0]].rates[2]:.2g}. "
            "Look at the scheduler's length, and whether it counts updates or epochs."
        )
    else:
        return
    text = f"In {seen.updates} updates most entries of {some_of(names)} have not moved: {cause}"
    yield Problem("stalled", tuple(names), text)


def in_frozen(seen: Frozen) -> Iterator[Problem]:
    yield Problem(
        "stalled",
        seen.parameters,
        f"An optimizer steps, and all its parameters are frozen: {some_of(seen.parameters)}. They have not moved in "
        f"{seen.updates} updates. Look for a requires_grad_(False) that is never undone, and build the optimizer "
        "after the last change to the model.",
    )


def _is_steady(course: Course) -> bool:
    """Neither a warm-up nor the tail of a decay."""
    first, halfway, last = course.rates
    return first == halfway == last or (course.highest_rate / 2 <= last <= halfway and last < max(first, halfway))


def _has_decayed(course: Course) -> bool:
    return course.rates[2] <= min(*course.rates[:2], course.highest_rate / 2)


def _is_owed_a_move(course: Course) -> bool:
    """Both a step along the gradient and one of the rate's own size would outlast the rounding of some entry."""
    least = course.rates[2] * np.minimum(np.abs(course.gradient), 1)
    return len(least) >= MARGIN and bool((least > MARGIN * course.epsilon * np.abs(course.before)).any())


def _moved(course: Course) -> np.typing.NDArray[np.bool_]:
    return (course.before != course.after) | (course.before != course.stepped)  # type: ignore[no-any-return]


def _rounded_away(courses: dict[str, Course]) -> list[str]:
    """Rounding to the nearest spares only small entries. Stochastic rounding lets a large one move now and then."""
    slow = {name: c for name, c in courses.items() if len(c.before) >= MARGIN and _moved(c).mean() < 0.5}
    names = [name for name, c in slow.items() if not _moved(c)[np.abs(c.before) >= np.median(np.abs(c.before))].any()]
    return names if MARGIN * (len(slow) - len(names)) <= len(slow) else []


def in_skips(seen: Skips) -> Iterator[Problem]:
    """A scaler starts too high, and soon finds its level. Below a scale of one, overflow is not the cause."""
    lasts, is_low = seen.count >= LONGEST_STREAK, seen.scale <= 1
    if (lasts and is_low) or (seen.is_whole_run and (is_low or 2 * seen.count >= LONGEST_STREAK)):
        yield Problem(
            "stalled",
            seen.parameters,
            f"{count(seen.count, 'update')} in a row had a gradient that is not finite, in "
            f"{some_of(seen.parameters)}, and none was applied. The loss scale is {seen.scale:.3g}. "
            "Run a few steps without the scaler or hook that discards them, and the guard names the operation.",
        )


def in_idle(seen: Idle) -> Iterator[Problem]:
    names, number = some_of(seen.parameters), count(len(seen.parameters), "parameter")
    if seen.are_held:
        text = f"A gradient is computed for {number} whose optimizer does not step: {names}. "
        text += "Call its step(), or set requires_grad=False."
    else:
        text = f"A gradient is computed for {number} that no optimizer holds: {names}. " + (
            f"The optimizers hold {count(seen.orphans, 'tensor')} that the model does not. "
            "Build them after the last change to the model."
            if seen.orphans
            else "Give them to one, or set requires_grad=False."
        )
    yield Problem("unoptimized", seen.parameters, text)

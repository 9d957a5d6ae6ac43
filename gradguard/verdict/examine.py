"""Take the cheapest path that can decide: carried differences, then the screen, then the audit."""

from gradguard.errors import WAYS_OUT, Inconclusive, TryAgain
from gradguard.verdict.audit import audit
from gradguard.verdict.carried import can_carry, check_carried, outline_of, should_carry
from gradguard.verdict.case import Case, Findings
from gradguard.verdict.compiled import check_compiled
from gradguard.verdict.screen import screen
from gradguard.verdict.standards import is_coarse
from gradguard.verdict.survey import AGREEMENT


def examine(case: Case) -> Findings:
    findings = _decide(case)
    _remember(case, findings)
    return findings


def _remember(case: Case, findings: Findings) -> None:
    memory, coarse = case.memory, case.is_coarse
    memory.needs_backward = coarse and not case.replay.keep_graph
    memory.carrying.pause = max(0, memory.carrying.pause - 1)
    if findings.broken:
        memory.carrying.vouched.clear()
        return
    memory.carrying.vouched.update(outline_of(case))
    rough = [] if coarse else [name for name, distance in findings.distances.items() if distance > AGREEMENT / 3]
    memory.note_null(case.profile, findings.resolution, {*findings.unexercised, *rough})


def _decide(case: Case) -> Findings:
    replay = case.replay
    if case.bit_exact:
        return _quickly(case) or audit(case)
    _learn_what_to_copy(case)
    close = not replay.peers.any(not abs(replay.recording.loss - case.backprop.loss) <= _allowed_drift(case))
    if replay.peers.any(replay.recording.draws_when_compiled):
        return (screen(case) if close else None) or check_compiled(case)
    if close:
        return _quickly(case) or audit(case)
    raise Inconclusive(
        f"running the step again gives a loss of {replay.recording.loss:.7g}, "
        f"and the real one was {case.backprop.loss:.7g}. "
        f"It depends on something that cannot be put back, such as a global, "
        f"or on something that it skips in a replay. {WAYS_OUT}"
    )


def _quickly(case: Case) -> Findings | None:
    if should_carry(case):
        return check_carried(case, case.known_cuts) or screen(case)
    findings = screen(case)
    if findings is None and case.near_miss is not None and can_carry(case):
        # Carried differences share the real step's forward rounding, and so tell it from a fault without an audit.
        return check_carried(case, case.near_miss)
    return findings


def _allowed_drift(case: Case) -> float:
    """Compiled code, atomics and skipped checkpoints reorder sums. A loss near zero is judged by its terms."""
    profile, epsilon = case.profile, case.replay.recording.epsilon
    size = max([abs(case.backprop.loss), *(reach / abs(case.backprop.scale) for reach in profile.reaches(case.names))])
    return size * epsilon * (2 if is_coarse(epsilon) else 100)


def _learn_what_to_copy(case: Case) -> None:
    replay = case.replay
    if replay.peers.any(replay.rewinder.learn_what_to_copy(replay.written_by_step())):
        raise TryAgain("the step overwrites a large tensor that it reads. From now on that is copied before a check.")

"""One check, from a real step to its report. The callback and the stand-alone functions both come through here."""

from collections.abc import Collection
from math import isfinite

from gradguard.diagnosis.culprits import Blame
from gradguard.diagnosis.diagnose import diagnose
from gradguard.diagnosis.nonfinite import blame_nonfinite, nonfinite_names
from gradguard.errors import WAYS_OUT, Abort, Inconclusive, is_out_of_memory
from gradguard.progress import log
from gradguard.replay.rehearsal import rehearse
from gradguard.replay.replay import Replay, ReplayError, replaying
from gradguard.report import Distance, Report, Workings
from gradguard.step.capture import Backprop
from gradguard.step.peers import Peers
from gradguard.step.step import Step
from gradguard.verdict.case import Case, Policy
from gradguard.verdict.examine import examine
from gradguard.verdict.exhaustive import wiggle_every_entry
from gradguard.verdict.memory import Memory
from gradguard.verdict.standards import is_coarse


class OutOfMemory(Inconclusive):
    pass


class StepRaised(Inconclusive):
    """The user's code raised on its first run, so the fault is its own and not the replay's."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"computing the loss raised {type(cause).__name__}: {cause}.")
        self.cause = cause


def check(step: Step, subject: Backprop | Collection[str], policy: Policy, memory: Memory, seed: int) -> Report:
    """A pass or a failure. Whatever else happens raises ``Inconclusive``, with everything put back.

    The ``subject`` is the result of the real backward pass or, if there was none, the names of the parameters to check.
    """
    try:
        with replaying(step, subject.scale if isinstance(subject, Backprop) else 1.0, seed) as replay:
            _record(replay, memory, first_run=not isinstance(subject, Backprop))
            if not replay.peers.any(replay.recording.communicates):
                replay.peers.leave()  # each rank's loss is its own, and so is the rest of its check
                replay.peers = Peers()
            backprop = subject if isinstance(subject, Backprop) else rehearse(replay, subject)
            if replay.peers.any(not isfinite(backprop.loss)):
                raise Inconclusive(nonfinite_loss(backprop.loss))
            bad = [] if backprop is subject else nonfinite_names(backprop.gradients)
            if bad:
                return _nonfinite_report(bad, blame_nonfinite(replay, bad), len(backprop.gradients))
            case = _open_case(replay, backprop, policy, memory)
            findings = examine(case)
            return diagnose(case, wiggle_every_entry(case, findings) if policy.exhaustive else findings)
    except Inconclusive:
        raise
    except (Exception, Abort) as error:
        log.debug("a check ended early", exc_info=True)
        raise explain(error) from None
    finally:
        step.peers.leave()


def _record(replay: Replay, memory: Memory, *, first_run: bool) -> None:
    try:
        replay.record_backward() if replay.peers.any(memory.needs_backward) else replay.record()
    except ReplayError as error:
        if first_run and not (error.explained or error.out_of_memory):
            raise StepRaised(error.cause) from None
        raise


def explain(error: BaseException) -> Inconclusive:
    if getattr(error, "out_of_memory", False) or is_out_of_memory(error):
        return OutOfMemory("the check ran out of memory.")
    if isinstance(error, Abort) or getattr(error, "explained", False):
        return Inconclusive(str(error))
    if isinstance(error, ReplayError):
        return Inconclusive(f"running the step again raised {error}. {WAYS_OUT}")
    return Inconclusive(f"the check itself raised {type(error).__name__}: {error}.")


def _open_case(replay: Replay, backprop: Backprop, policy: Policy, memory: Memory) -> Case:
    recording = replay.recording
    bit_exact = recording.loss == backprop.loss and not is_coarse(recording.loss_epsilon)  # 16 bits agree by chance
    case = Case(replay, backprop, policy, memory, bit_exact=not replay.peers.any(not bit_exact))
    local = {site: source.own or case.excuses(site) for site, source in replay.recording.cuts.items()}
    case.cut_sites = {site: silent for found in replay.peers.gather(local) for site, silent in found.items()}
    return case


def check_nonfinite(step: Step | None, names: Collection[str], scale: float, total: int) -> Report:
    """The report on a finite loss whose gradient is not finite in ``names``."""
    blame = Blame()
    if step is not None:
        try:
            with replaying(step, scale, 0) as replay:
                blame = blame_nonfinite(replay, names)
        except (Exception, Abort):
            log.debug("the search for a non-finite value ended early", exc_info=True)
        finally:
            step.peers.leave()
    return _nonfinite_report(names, blame, total)


def _nonfinite_report(names: Collection[str], blame: Blame, total: int) -> Report:
    return Report(
        "fail",
        distance=1.0,
        error_bar=0.0,
        reason="NaN or infinity, though the loss is finite",
        broken=dict.fromkeys(names, Distance(1.0, 0.0)),
        culprits=tuple(blame.culprits),
        candidates=tuple(blame.candidates),
        _workings=Workings(
            distances=dict.fromkeys(names, 1.0),
            sampled=total,
            headline="backprop gives a gradient that is not finite",
            measured=False,
        ),
    )


def nonfinite_loss(loss: float) -> str:
    return f"the loss is not finite ({loss}), which is a fault of the forward pass or the data, and not of a gradient."

"""What follows a report: evidence, logs and alerts, and then the user's choice of raising, stopping or going on."""

import os
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gradguard import _torch
from gradguard.callbacks.attempt import Attempt
from gradguard.callbacks.checker import updates_in_backward
from gradguard.callbacks.options import Options
from gradguard.callbacks.reporter import Reporter
from gradguard.callbacks.said import Said
from gradguard.errors import Abort, BrokenGradientError
from gradguard.outputs.evidence import write_evidence
from gradguard.report import Report
from gradguard.step.peers import gather_from_ranks
from gradguard.step.step import Start

MOST_FOLDERS = 3
"""Evidence folders per fit and rank."""


class Halt(Abort):
    """Leaves the batch before its update, for ``on_failure="stop"``."""

    def __init__(self, loss: Tensor | None) -> None:
        self.loss = loss


class Outcomes:
    def __init__(self, trainer: Any, module: Any, options: Options, said: Said, reports: deque[Report]) -> None:
        self._trainer, self._module, self._options, self._said, self._reports = trainer, module, options, said, reports
        self.reporter = Reporter(trainer, module, said, options.alerts)
        self._folder, self._folders_written = _evidence_folder(trainer, options), 0

    def settle(
        self, report: Report, attempt: Attempt | None, coverage: float, overhead: float, *, blind: bool = False
    ) -> None:
        on_failure = self._options.on_failure
        news = report.verdict == "fail" and (on_failure != "warn" or self._said.is_news(report))
        if report.verdict == "fail":
            report = replace(report, _workings=replace(report._workings, consequence=self._consequence()))
        if news and attempt is not None:
            report = self._with_evidence(report, attempt)
        self._reports.append(report)
        self.reporter.publish(report, coverage, overhead, ends_run=on_failure != "warn", blind=blind)
        if news and on_failure == "raise":
            raise BrokenGradientError(report)
        if news:
            self.reporter.warn(str(report))
        if news and on_failure == "stop":
            raise Halt(attempt.loss if attempt else None)

    def _consequence(self) -> str:
        if updates_in_backward(self._module):
            return (
                "An optimizer steps inside backward here, so the weights have already been updated with this gradient."
            )
        if self._options.on_failure == "warn":
            return 'Training goes on with this gradient, since on_failure="warn".'
        return "No weight has been updated with this gradient."

    def _with_evidence(self, report: Report, attempt: Attempt) -> Report:
        if self._folder is None or self._folders_written >= MOST_FOLDERS:
            return report
        self._folders_written += 1
        trainer, several = self._trainer, self._trainer.world_size > 1
        setup = {
            "precision": str(trainer.precision),
            "device": trainer.strategy.root_device.type,
            "sharded": any(map(_torch.is_sharded, self._module.parameters())),
            "backward": attempt.ordinal,
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
        }
        name = f"step-{report.step}" + (f"-rank-{trainer.global_rank}" if several else "")
        try:
            if not isinstance(attempt.start, Start):
                raise RuntimeError("the state before the step was not saved")
            report = replace(
                report,
                evidence=str(write_evidence(self._folder, name, report, attempt.start, attempt.arguments, setup)),
            )
        except Exception as error:
            report = report._with_note(f"The evidence could not be written ({type(error).__name__}: {error}).")
        return gather_from_ranks(report)[report.rank or 0] if several else report


def _evidence_folder(trainer: Any, options: Options) -> Path | None:
    if not isinstance(options.evidence, bool):
        return Path(options.evidence).absolute()
    if not options.evidence:
        return None
    folder = str(trainer.log_dir or trainer.default_root_dir)  # a collective, so every rank asks now
    if "://" in folder:
        folder = os.getcwd()
    if not trainer.loggers or os.path.abspath(folder) == os.getcwd():
        folder = os.path.join(folder, "lightning_logs")
    return Path(folder).absolute() / "gradguard"

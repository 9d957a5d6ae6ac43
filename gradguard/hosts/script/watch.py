"""The guard of a whole process. It imports PyTorch only once the script has."""

import atexit
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from gradguard.hosts.script.children import Children
from gradguard.hosts.script.imports import ImportHooks
from gradguard.hosts.script.ledger import Ledger
from gradguard.hosts.script.preflight import Preflight
from gradguard.hosts.script.request import Request
from gradguard.progress import only_to, say

if TYPE_CHECKING:
    from gradguard.report import Report

NO_BACKWARD = "the script has called no backward pass that the guard could see, so nothing has been checked."


class Watch:
    current: "Watch | None" = None

    def __init__(self, request: Request, parent: str | None = None) -> None:
        """``parent`` is the folder in which the process that has started this one looks for its findings."""
        if Watch.current is not None:
            Watch.current.close()
        self.request, self._parent, self._parts = request, parent, ExitStack()
        self.ledger = Ledger(request.json if parent is None else os.path.join(parent, f".{os.getpid()}"))
        self._guard: Any = None
        self.preflight = Preflight(self.ledger) if request.is_preflight else None
        self._imports = ImportHooks()
        self._children = Children(self.ledger, partial(Watch, request), request.flags)
        if self.preflight is not None:
            self._children.after_join = self.preflight.after_join
            self.preflight.protect_files(self._imports)
        self._parts.enter_context(only_to(None if request.flags is None else sys.__stderr__))
        Watch.current = self
        atexit.register(self._at_exit)
        try:
            self._imports.around("torch", self._around_pytorch)
        except BaseException:
            self._leave()
            raise

    @contextmanager
    def _around_pytorch(self) -> Iterator[None]:
        yield
        state = random.getstate()
        from gradguard.hosts.script.guard import ScriptGuard

        random.setstate(state)
        self._guard = ScriptGuard(**self.request.options)
        self._guard.begin(self.request, self.ledger, self._imports, self.preflight)

    @property
    def reports(self) -> list["Report"]:
        """The most recent reports, oldest first."""
        return list(self.ledger)

    def close(self) -> None:
        """Writes the closing line, and leaves PyTorch as it was."""
        self.__exit__(None, None)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, kind: object, error: BaseException | None, *traceback: object) -> bool:
        """A preflight's end is no error."""
        if Watch.current is not self:
            return False
        has_ended = self.preflight is not None and self.preflight.is_its_end(error)
        is_finished = error is None or has_ended or (isinstance(error, SystemExit) and not error.code)
        try:
            if self._guard is not None:
                self._guard.end(error, finished=is_finished)
        finally:
            self._children.close()
            if not (self.ledger.rows or self._parent or self.preflight) and is_finished and self._guard is not None:
                say(NO_BACKWARD, logging.WARNING)
            self._save()
            self._leave()
        return has_ended

    def _save(self) -> None:
        if self.preflight is not None:
            self.preflight.allow_for_a_moment(self._write)
        else:
            self._write()

    def _write(self) -> None:
        ledger = self.ledger
        try:
            ledger.is_first_rank |= self._parent is not None and not ledger.rows
            ledger.save(is_last=True)
            if self._parent is not None and ledger.file is not None and ledger.is_first_rank:
                os.replace(ledger.file, os.path.join(self._parent, f"{os.getpid()}.json"))
        except OSError as error:
            if self._parent is None:
                say(f"the reports cannot be written to {ledger.file} ({error})", logging.WARNING)

    def _at_exit(self) -> None:
        self.__exit__(None, getattr(sys, "last_value", None))

    def _leave(self) -> None:
        Watch.current = None
        atexit.unregister(self._at_exit)
        self._imports.remove()
        self._children.patches.remove()
        self._parts.close()

    def leave_a_fork(self) -> None:
        """The run is the parent's."""
        if self._guard is not None:
            self._guard.leave()
        if self.preflight is not None:
            self.preflight.is_armed = False
        self._leave()


def _after_fork() -> None:
    if Watch.current is not None:
        Watch.current.leave_a_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def watch(*, log_dir: str | os.PathLike[str] | None = None, **options: Any) -> Watch:
    """Guard whatever this process trains from now on, as ``gradguard run`` does. ``options`` are ``GradGuard``'s.

    Under that command it changes nothing, and returns the command's own guard.
    """
    if Watch.current is not None and Watch.current.request.flags is not None:
        return Watch.current
    return Watch(Request(options, None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir))))

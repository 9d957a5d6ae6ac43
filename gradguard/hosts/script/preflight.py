"""End a script once its early checks have their verdicts, and before it can overwrite a file."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

from gradguard.guard.schedule import EARLY
from gradguard.hosts.script.backups import Backups
from gradguard.hosts.script.imports import ImportHooks
from gradguard.hosts.script.lasting import LastingPatches
from gradguard.hosts.script.ledger import Ledger

PATIENCE, MOST_BACKWARDS = 32, 256
"""Backward passes for which a loss is waited for, and after which a preflight ends whatever it has."""
MOST_TRIES = 8
"""To end a script that catches everything."""
_SAVERS = {"torch": ["save"], "safetensors.torch": ["save_file"]}
"""They write in native code, which Python's audit does not see. Each takes the path second."""
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".zip", ".tar", ".npz", ".h5")
_CACHES = ("__pycache__", f"{os.sep}.cache{os.sep}", "torchinductor_", f"{os.sep}.triton{os.sep}", "gradguard-")


class PreflightEnds(SystemExit):
    """It passes through a script's ``except Exception``."""


class Preflight:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.backwards = ledger, 0
        self._latest: dict[str, int] = {}
        self._made: set[str] = set()
        """The files that this run has made itself."""
        self._patches, self._backups = LastingPatches(), Backups()
        self.is_armed, self.stopped_at = True, ""
        self._tries = 0
        self.exit_at_once: Callable[[], object] = lambda: None
        self.is_ours: Callable[[], bool] = lambda: False
        """Whether the guard itself is at work."""

    def before_backward(self) -> None:
        """The update that followed the last one has been seen too."""
        rows = self._ledger.rows.values()
        if self._ledger.row is not None:
            self._latest[self._ledger.row.loss] = self.backwards
        waiting = [row for row in rows if self.backwards - self._latest.get(row.loss, 0) < PATIENCE]
        has_verdicts = self.backwards > EARLY[-1] and all(len(row.verdicts) >= len(EARLY) for row in waiting)
        has_failed = any(row.verdict == "fail" for row in rows)
        if self._ledger.has_ended or has_verdicts or has_failed or self.backwards >= MOST_BACKWARDS:
            self.end()
        self.backwards += 1

    def after_join(self) -> None:
        if (
            self._ledger.has_ended
            and sys.exc_info()[1] is None
            and threading.current_thread() is threading.main_thread()
        ):
            self.end()

    def end(self) -> NoReturn:
        self._ledger.has_ended, self._tries = True, self._tries + 1
        if self._tries > MOST_TRIES:
            self.exit_at_once()
        raise PreflightEnds

    def is_its_end(self, error: BaseException | None) -> bool:
        return isinstance(error, PreflightEnds)

    def protect_files(self, imports: ImportHooks) -> None:
        """To the end of the process, since a script may save in a ``finally`` or at exit."""
        sys.addaudithook(self._audit)
        atexit.register(self.restore_files)  # before the script's own handlers, and so run after them
        for name in _SAVERS:
            imports.around(name, partial(self._around_saver, name))

    def restore_files(self) -> None:
        self.allow_for_a_moment(self._backups.restore)

    def allow_for_a_moment(self, write: Callable[[], None]) -> None:
        was_armed, self.is_armed = self.is_armed, False
        try:
            write()
        finally:
            self.is_armed = was_armed

    @contextmanager
    def _around_saver(self, name: str) -> Iterator[None]:
        yield
        for function in _SAVERS[name]:
            self._patches.wrap(sys.modules[name], function, self._save)

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One rank must not leave before the others, so there nothing is written and the script goes on."""
        target, ranks = (
            args[1] if args[1:] else kwargs.get("f", kwargs.get("filename")),
            sys.modules["torch"].distributed,
        )
        is_among_ranks = ranks.is_available() and ranks.is_initialized() and self.is_armed and not self.is_ours()
        if is_among_ranks and isinstance(target, str | os.PathLike) and (self.backwards or os.path.exists(target)):
            return None
        self._before_write(target, is_checkpoint=True)
        return original(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and args[2] & (os.O_TRUNC | os.O_EXCL):
            self._before_write(args[0])
        elif event == "os.rename":
            self._before_write(args[1])
        elif event == "os.remove" and args[1] in (None, -1):
            self._before_write(args[0])
        elif event == "shutil.rmtree" and self.is_armed:
            for folder, _, names in os.walk(os.fsdecode(args[0])):
                for name in names:
                    self._before_write(os.path.join(folder, name))

    def _before_write(self, target: Any, *, is_checkpoint: bool = False) -> None:
        """A checkpoint of these few steps is not made either: a job might resume from it."""
        if not self.is_armed or not isinstance(target, str | bytes | os.PathLike) or self.is_ours():
            return
        path = os.path.abspath(os.fsdecode(target))
        if path in self._made or any(part in path for part in _CACHES) or path == self._ledger.file:
            return
        is_old, is_checkpoint = os.path.isfile(path), is_checkpoint or path.endswith(_CHECKPOINTS)
        if is_old:
            must_end = is_checkpoint or bool(self.backwards) or not self._backups.keep(path)
        else:  # nor may a ``finally`` block mark the run as done
            must_end = (is_checkpoint and bool(self.backwards)) or self.is_its_end(sys.exc_info()[1])
        if must_end:
            self.stopped_at = self.stopped_at or ("" if self._ledger.has_ended else path)
            self.end()
        if not is_old:
            self._made.add(path)

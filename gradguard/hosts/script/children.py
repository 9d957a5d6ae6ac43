"""Guard the processes in which a script trains. A rank that went without would leave the others waiting."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gradguard.hosts.script.lasting import LastingPatches
from gradguard.hosts.script.ledger import Ledger


class Children:
    def __init__(self, ledger: Ledger, watch_in_child: Callable[[str], Any], flags: list[str] | None) -> None:
        """``watch_in_child`` takes the folder for its findings. ``flags`` are the command's, if that has started it."""
        self._ledger, self._watch_in_child, self._flags = ledger, watch_in_child, flags
        self._folder: str | None = None
        self.after_join: Callable[[], None] = lambda: None
        self.patches = LastingPatches()
        self.patches.wrap(BaseProcess, "start", self._start)
        self.patches.wrap(BaseProcess, "join", self._join)
        if flags is not None:
            self.patches.wrap(subprocess.Popen, "__init__", self._open)
            self.patches.wrap(subprocess.Popen, "wait", self._join)

    def collect(self) -> None:
        """From those that have ended."""
        for file in sorted(Path(self._folder).glob("*.json")) if self._folder else ():
            self._ledger.take_in(file)
            file.unlink()

    def close(self) -> None:
        self.patches.remove()
        self.collect()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _new_folder(self) -> str:
        self._folder = self._folder or tempfile.mkdtemp(prefix="gradguard-")
        return self._folder

    def _start(self, original: Callable[..., None], process: Any) -> None:
        """A daemon, such as a ``DataLoader``'s worker, only fetches data."""
        if process.daemon or "run" in vars(process) or not _can_be_sent(self._watch_in_child):
            return original(process)
        process.run = _Guarded(process, self._watch_in_child, self._new_folder())
        try:
            return original(process)
        finally:
            del process.run

    def _join(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._folder is not None:
            self.collect()
            self.after_join()
        return result

    def _open(self, original: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any) -> None:
        """Lightning, ``torchrun`` and ``accelerate launch`` start a script anew, and say so in its environment."""
        given, added = args[0] if args else kwargs.get("args"), set(kwargs.get("env") or ()) - set(os.environ)
        is_launch = any(name == "LOCAL_RANK" or str(name).startswith("ACCELERATE_") for name in added)
        is_launch |= (kwargs.get("env") or os.environ).get("LOCAL_RANK") != os.environ.get("LOCAL_RANK")
        if not (is_launch and isinstance(given, list | tuple) and given[1:] and given[0] == sys.executable):
            return original(process, *args, **kwargs)
        python, script = (given[:2], given[2:]) if given[1] == "-u" else (given[:1], given[1:])
        if not script or (str(script[0]).startswith("-") and script[0] != "-m") or "gradguard" in script[:2]:
            return original(process, *args, **kwargs)
        assert self._flags is not None
        command = [*python, "-m", "gradguard", *self._flags, "--parent", self._new_folder(), *script]
        original(process, command, *args[1:], **{key: value for key, value in kwargs.items() if key != "args"})
        process.args = given
        return None


class _Guarded:
    """Stands for a process's ``run``, and travels with it."""

    def __init__(self, process: BaseProcess, watch: Callable[[str], Any], folder: str) -> None:
        self._process, self._watch, self._folder = process, watch, folder

    def __call__(self) -> None:
        del self._process.run
        with self._watch(self._folder):
            self._process.run()


def _can_be_sent(value: Any) -> bool:
    try:
        pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):  # an alert may be a local function
        return False
    return True

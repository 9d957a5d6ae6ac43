"""Under the command the guard writes only to its own folder, and its messages show the command's options."""

import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gradguard.guard.host import Host
from gradguard.guard.patches import Patches
from gradguard.hosts.loop.host import LoopHost
from gradguard.hosts.script.request import Request
from gradguard.replay.context import is_checking


class _Flags(str):
    def format(self, option: str) -> str:  # type: ignore[override]
        """``allow=[Fused, "a.py:3"]`` becomes ``--allow Fused --allow a.py:3``. The entries may still be to come."""
        name, _, value = option.replace("_", "-", option.partition("=")[0].count("_")).partition("=")
        entries = value.removeprefix("[").removesuffix("]")
        if entries == "{}":
            return _Allowing()
        return " ".join(f"--{name} {shlex.quote(entry.strip(chr(34)))}" for entry in entries.split(", "))


class _Allowing(str):
    def format(self, entries: str) -> str:  # type: ignore[override]
        return _Flags().format(f"allow=[{entries}]")


@contextmanager
def silence() -> Iterator[None]:
    """A module that prints or logs does so once, however often a check runs it."""
    patches = Patches()

    def drop(original: Any, *args: Any) -> Any:
        return (len(args[0]) if type(args[0]) is str else None) if is_checking() else original(*args)

    try:
        for stream in {id(each): each for each in (sys.stdout, sys.stderr) if hasattr(each, "__dict__")}.values():
            patches.wrap_in_this_thread(stream, "write", drop)
        patches.wrap_in_this_thread(logging.Logger, "handle", drop)
        yield
    finally:
        patches.remove()


class Outputs(LoopHost):
    """One event file for all the runs of a script."""

    def __init__(self, request: Request) -> None:
        super().__init__(nn.Module(), [], request.log_dir)
        self._folder = request.log_dir or request.folder
        self.usage = "gradguard.watch({})" if request.flags is None else _Flags()

    def log_folder(self) -> str:
        return self._folder

    def take_over(self, host: Any) -> Host:
        """From a host that would use the script's loggers."""
        self.rank, is_hosts = host.rank, host.is_own
        for name in ("usage", "loggers", "tensorboard_writers", "log_folder"):
            setattr(host, name, getattr(self, name))
        host.is_own = lambda value: self.is_own(value) or is_hosts(value)
        return host  # type: ignore[no-any-return]

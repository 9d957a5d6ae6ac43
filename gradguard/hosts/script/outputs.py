"""Under the command the guard writes only to its own folder, and its messages show the command's options."""

import shlex
from typing import Any

from torch import nn

from gradguard.guard.host import Host
from gradguard.hosts.loop.host import LoopHost
from gradguard.hosts.script.request import Request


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

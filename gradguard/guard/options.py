"""The guard's options, and what is said when they are wrong."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from gradguard.allow import Allowances
from gradguard.arguments import matches, require_choice, require_match
from gradguard.outputs.alerts import Alert
from gradguard.outputs.evidence import Folder
from gradguard.tensors import named_tensors


@dataclass(frozen=True)
class Options:
    every_n_steps: int | None
    max_overhead: float
    max_seconds: float | None
    on_failure: str
    cuts: str
    problems: str
    independent_samples: bool
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    max_tensors: int | None
    allow: Allowances
    alerts: tuple[Alert, ...]
    watch_nonfinite: bool
    evidence: bool | str | os.PathLike[str]
    loss_fn: Callable[[Any, Any], Tensor] | None
    must_check: tuple[str, ...] = ()
    only_backward: int | None = None
    """With ``must_check``, what a recheck is about."""

    def __post_init__(self) -> None:
        for name in ("every_n_steps", "max_tensors"):
            value = getattr(self, name)
            if value is not None:
                _require(name, value, _is(value, Integral), "a whole number or None", TypeError)
                _require(name, value, value >= 1, "at least 1")
                object.__setattr__(
                    self, name, int(value)
                )  # NumPy's numbers would keep a checkpoint from loading safely
        share = "a share of training time above 0 and at most 1, such as 0.01 for 1%"
        _require("max_overhead", self.max_overhead, _is(self.max_overhead, Real), share, TypeError)
        _require("max_overhead", self.max_overhead, 0 < self.max_overhead <= 1, share)
        object.__setattr__(self, "max_overhead", float(self.max_overhead))
        if self.max_seconds is not None:
            _require(
                "max_seconds", self.max_seconds, _is(self.max_seconds, Real), "a number of seconds or None", TypeError
            )
            _require("max_seconds", self.max_seconds, self.max_seconds > 0, "above 0")
        require_choice("on_failure", self.on_failure, ("raise", "stop", "warn"))
        require_choice("cuts", self.cuts, ("warn", "fail"))
        require_choice("problems", self.problems, ("warn", "fail"))
        for name in ("include", "exclude"):
            for glob in getattr(self, name):
                _require(name, glob, isinstance(glob, str), "a list of globs over parameter names", TypeError)
        for alert in self.alerts:
            if not callable(alert):  # its value may be a secret URL
                raise TypeError(
                    f"alerts must be callables that take a Report, but one is a {type(alert).__name__}. "
                    "For a URL, use gradguard.Webhook(url)."
                )
        for name in ("watch_nonfinite", "independent_samples"):
            _require(name, getattr(self, name), isinstance(getattr(self, name), bool), "True or False", TypeError)
        _require(
            "evidence",
            self.evidence,
            isinstance(self.evidence, bool | str | os.PathLike),
            "True, False or a folder",
            TypeError,
        )
        if not isinstance(self.evidence, bool):
            Folder.at(self.evidence)
        _require(
            "loss_fn",
            self.loss_fn,
            self.loss_fn is None or callable(self.loss_fn),
            "a function of the module and the batch",
            TypeError,
        )

    def selects(self, name: str) -> bool:
        included = not self.include or any(matches(name, glob) for glob in self.include)
        return included and not any(matches(name, glob) for glob in self.exclude)

    def require_matches(self, module: nn.Module) -> None:
        aliases = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        buffers = dict(module.named_buffers())
        names = [name for name in named_tensors(module) if name not in buffers]
        for option in ("include", "exclude"):
            for glob in getattr(self, option):
                tied = any(matches(alias, glob) for alias in aliases)
                require_match(
                    option, glob, names, "parameter", " It is tied to another, whose name counts." if tied else ""
                )
        self.allow.require_matches(module)
        if names and not any(map(self.selects, names)):
            raise ValueError(
                f"include={list(self.include)} and exclude={list(self.exclude)} leave no parameter to check"
            )


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _require(name: str, value: Any, holds: bool, wanted: str, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"{name} must be {wanted}, but got {value!r}")

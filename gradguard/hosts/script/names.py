"""Options name a script's modules and classes before those exist."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

from gradguard.allow import Allowances
from gradguard.arguments import matches
from gradguard.guard.options import Options
from gradguard.hosts.script.models import Models
from gradguard.hosts.script.request import WrongOption


@dataclass(frozen=True)
class _Options(Options):
    idle: Collection[str] = ()

    def selects(self, name: str) -> bool:
        return name not in self.idle and super().selects(name)


def resolved(options: Options, models: nn.Module, *, is_strict: bool = True) -> Options:
    """A glob may have the model's variable in front or not, and a class needs no path. Later models may lack them."""
    modules = [name for name, _ in models.named_modules()]
    tensors = [name for name, _ in models.named_parameters()]

    variable, roots = (models.variable, models.roots) if isinstance(models, Models) else ("model", {})

    def spelt(glob: str, names: list[str]) -> list[str]:
        others = [glob.removeprefix(f"{variable}."), *(f"{root}.{glob}" for root in roots)]
        matching = [each for each in dict.fromkeys([glob, *others]) if any(matches(name, each) for name in names)]
        return [glob] if glob in matching else matching

    def allowed(entry: object) -> list[object]:
        classes = (kind for base in (nn.Module, torch.autograd.Function) for kind in _subclasses(base))
        return [*(spelt(entry, modules) or {k for k in classes if k.__name__ == entry})] if type(entry) is str else []

    found = replace(
        options,
        include=tuple(each for glob in options.include for each in spelt(glob, tensors) or [glob]),
        exclude=tuple(each for glob in options.exclude for each in spelt(glob, tensors) or [glob]),
        allow=Allowances([each for entry in options.allow.entries for each in allowed(entry) or [entry]]),
    )
    try:
        found.require_matches(models)
    except ValueError as error:
        if is_strict:
            raise WrongOption(str(error)) from None
    return _Options(**vars(found), idle=models.idle) if isinstance(models, Models) else found


def _subclasses(base: type) -> Iterator[type]:
    for kind in list[type](type.__subclasses__(base)):
        yield kind
        yield from _subclasses(kind)

"""Evidence folders: enough of a failing step to check it again elsewhere. ``docs/formats.md`` has the layout."""

import itertools
import json
import os
import posixpath
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import fsspec
import torch
from torch import Tensor

from gradguard import _torch
from gradguard.outputs.batches import decode, encode
from gradguard.outputs.needs import needs_of
from gradguard.outputs.plain import as_json
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.step import Start
from gradguard.tensors import is_plain, named_tensors

FORMAT_VERSION = 2
DEFAULT_FOLDER = "_gradguard"
"""Hugging Face's trainers upload nothing that begins with an underscore, and no import takes it for the package."""
LARGEST_FROZEN_BASE = 64 << 20


@dataclass(frozen=True)
class Evidence:
    report: dict[str, Any]
    setup: dict[str, Any]
    arguments: tuple[Any, ...]
    weights: dict[str, Tensor]
    generators: GlobalGenerators
    missing: list[str]
    """The parts of the arguments that were not stored."""


class Folder(NamedTuple):
    """On a disk, or at any address that fsspec opens."""

    system: Any
    path: str

    @classmethod
    def at(cls, address: str | os.PathLike[str]) -> "Folder":
        try:
            return cls(*fsspec.url_to_fs(os.fspath(address) or "."))
        except (ImportError, ValueError) as error:
            raise ValueError(f"evidence: the address {address} cannot be opened ({error})") from error

    @property
    def is_local(self) -> bool:
        return "file" in self.system.protocol

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.system, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.system.unstrip_protocol(self.path))

    def open(self, mode: str) -> Any:
        return self.system.open(self.path, mode)

    def hide_from_git(self) -> None:
        if self.is_local:
            self.system.makedirs(self.path, exist_ok=True)
            self.system.pipe_file((self / ".gitignore").path, b"*\n")


def write_evidence(
    parent: Folder,
    name: str,
    report: Report,
    start: Start,
    arguments: Any,
    setup: Mapping[str, Any],
    elsewhere: Collection[str] = (),
) -> str:
    """The folder appears whole or not at all, and never replaces an earlier one. Others write what is ``elsewhere``."""
    system, names = parent.system, itertools.chain([name], (f"{name}.{copy}" for copy in itertools.count(1)))
    folder = next(parent / candidate for candidate in names if not system.exists((parent / candidate).path))
    # A store cannot move a folder in one piece. There, report.json comes last.
    scratch = parent / f".writing-{uuid.uuid4().hex}" if parent.is_local else folder
    system.makedirs(scratch.path, exist_ok=True)
    try:
        state, left_out = _state_before(start, arguments, elsewhere, is_loop=setup.get("host") == "loop")
        with (scratch / "state.pt").open("wb") as file:
            torch.save(state, file.path if parent.is_local else file)
        header = {
            "format_version": FORMAT_VERSION,
            "report": as_json(replace(report, evidence=str(folder))),
            "message": str(report),
            "setup": {**setup, "torch": str(torch.__version__), "left_out": left_out},
        }
        system.pipe_file((scratch / "report.json").path, json.dumps(header, indent=1, allow_nan=False).encode())
        if parent.is_local:
            os.rename(scratch.path, folder.path)
    except BaseException:
        for file_name in ("report.json", "state.pt"):  # one by one, since fsspec takes a folder's name for a pattern
            with suppress(Exception):
                system.rm_file((scratch / file_name).path)
        with suppress(Exception):
            system.rmdir(scratch.path)
        raise
    return str(folder)


def _state_before(
    start: Start, arguments: Any, elsewhere: Collection[str], *, is_loop: bool
) -> tuple[dict[str, Any], list[str]]:
    parameters = {name: p for name, p in start.root.named_parameters() if not torch.nn.parameter.is_lazy(p)}
    with start.rewinding(parameters.values()) as rewinder:
        frozen = [n for n, p in parameters.items() if not (p.requires_grad or rewinder.required_grad(p))]
        left_out = frozen if sum(parameters[name].nbytes for name in frozen) > LARGEST_FROZEN_BASE else []
        rewinder.rewind()
        weights, root = {}, rewinder.view.see(start.root)
        for name, tensor in (named_tensors(root) | parameters).items():
            values = _torch.local_part(tensor)
            values = rewinder.earlier_values.get(id(tensor), values) if values is tensor else values
            if name not in left_out and name not in elsewhere and is_plain(values):
                weights[name] = values.detach().to("cpu", copy=name not in parameters)
        batch, *rest = rewinder.view.see(arguments)
        needs = needs_of(start, **batch) if is_loop and rest == [False] else needs_of(start)
        return {
            "arguments": {**encode(()), "items": [encode(batch, needs), *map(encode, rest)]},
            "weights": weights,
            "generators": encode(start.generators.as_plain()),
        }, left_out


def read_evidence(address: str | os.PathLike[str]) -> Evidence:
    folder = Folder.at(address)
    if not folder.system.isdir(folder.path):
        raise FileNotFoundError(f"there is no evidence folder at {folder}")
    try:
        header = json.loads(folder.system.cat_file((folder / "report.json").path))
        version = int(header["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder} is not whole: its report.json is missing, truncated or damaged ({error})"
        ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has evidence format version {version}, which is newer than the {FORMAT_VERSION} that this "
            "gradguard reads. Upgrade gradguard."
        )
    try:
        with (folder / "state.pt").open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
        generators = GlobalGenerators.from_plain(decode(state["generators"]))
        arguments = decode(state["arguments"], missing := list[str]())
        weights = state["weights"]
    except Exception as error:  # a damaged archive raises many kinds
        raise ValueError(f"{folder} is not whole: its state.pt is missing, truncated or damaged ({error})") from error
    if beside := header["setup"].get("weights_in"):
        other = Folder(folder.system, posixpath.dirname(folder.path.rstrip("/"))) / posixpath.basename(beside)
        weights = read_evidence(str(other)).weights | weights
    return Evidence(header["report"], header["setup"], arguments, weights, generators, missing)

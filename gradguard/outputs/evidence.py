"""Evidence folders: enough of a failing step to check it again elsewhere. ``docs/formats.md`` has the layout."""

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradguard import _torch
from gradguard.outputs.batches import decode, encode
from gradguard.outputs.plain import as_json
from gradguard.report import Report
from gradguard.step.generators import GlobalGenerators
from gradguard.step.step import Start
from gradguard.tensors import is_plain

FORMAT_VERSION = 1
LARGEST_FROZEN_BASE = 64 << 20


@dataclass(frozen=True)
class Evidence:
    report: dict[str, Any]
    setup: dict[str, Any]
    arguments: tuple[Any, ...]
    weights: dict[str, Tensor]
    generators: GlobalGenerators


def write_evidence(
    parent: Path, name: str, report: Report, start: Start, arguments: Any, setup: Mapping[str, Any]
) -> Path:
    """The folder appears whole or not at all, and never replaces an earlier one."""
    parent.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([name], (f"{name}.{copy}" for copy in itertools.count(1)))
    folder = next(parent / candidate for candidate in names if not (parent / candidate).exists())
    scratch = Path(tempfile.mkdtemp(prefix=".writing-", dir=parent))
    try:
        state, left_out = _state_before(start, arguments)
        torch.save(state, scratch / "state.pt")
        header = {
            "format_version": FORMAT_VERSION,
            "report": as_json(replace(report, evidence=str(folder))),
            "message": str(report),
            "setup": {**setup, "torch": str(torch.__version__), "left_out": left_out},
        }
        (scratch / "report.json").write_text(json.dumps(header, indent=1, allow_nan=False), encoding="utf-8")
        scratch.chmod(parent.stat().st_mode)
        os.rename(scratch, folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _state_before(start: Start, arguments: Any) -> tuple[dict[str, Any], list[str]]:
    parameters = dict(start.root.named_parameters())
    with start.rewinding(parameters.values()) as rewinder:
        frozen = [n for n, p in parameters.items() if not (p.requires_grad or rewinder.required_grad(p))]
        left_out = frozen if sum(parameters[name].nbytes for name in frozen) > LARGEST_FROZEN_BASE else []
        rewinder.rewind()
        weights, root = {}, rewinder.view.see(start.root)
        for name, tensor in [*parameters.items(), *root.named_buffers()]:
            values = rewinder.earlier_values.get(id(tensor), _torch.local_part(tensor))
            if name not in left_out and is_plain(values):
                weights[name] = values.detach().to("cpu", copy=name not in parameters)
        return {
            "arguments": encode(rewinder.view.see(arguments)),
            "weights": weights,
            "generators": encode(start.generators.as_plain()),
        }, left_out


def read_evidence(folder: str | os.PathLike[str]) -> Evidence:
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no evidence folder at {folder}")
    try:
        header = json.loads((folder / "report.json").read_text(encoding="utf-8-sig"))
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
        state = torch.load(folder / "state.pt", map_location="cpu", weights_only=True)
        generators = GlobalGenerators.from_plain(decode(state["generators"]))
        return Evidence(header["report"], header["setup"], decode(state["arguments"]), state["weights"], generators)
    except Exception as error:  # a damaged archive raises many kinds
        raise ValueError(f"{folder} is not whole: its state.pt is missing, truncated or damaged ({error})") from error

"""Compare the tensors that every rank holds whole. All ranks call each function here together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from gradguard.observation import Entries, Handover, Replica, Replicas, Sketch
from gradguard.step.peers import add_over_ranks, gather_from_ranks


def with_mean_over_ranks(handovers: Sequence[Handover], device: torch.device) -> list[Handover]:
    """A loop may average its gradients itself, also those that this rank's batch did not reach."""
    rows = [(i, name, sketch) for i, handover in enumerate(handovers) for name, sketch in handover.given.items()]
    own = [handovers[i].accumulated.get(name) or Sketch.of(0 * s.entries, 0 * s.projections) for i, name, s in rows]
    means = _means([part for sketch in own for part in (sketch.entries, sketch.projections)], device)
    if means is None:  # nothing can be said of what the ranks make of their gradients together
        return [replace(handover, otherwise=[{}]) for handover in handovers]
    found: list[dict[str, Sketch]] = [{} for _ in handovers]
    for (i, name, _), entries, projections in zip(rows, means[::2], means[1::2], strict=True):
        found[i][name] = Sketch.of(entries, projections)
    return [replace(each, otherwise=[*each.otherwise, mean]) for each, mean in zip(handovers, found, strict=True)]


def compare(
    first: Mapping[str, Entries], now: Mapping[str, Entries], given: Mapping[str, Entries], device: torch.device
) -> Replicas:
    names = [name for name in now if name in given and len(first.get(name, ())) == len(now[name])]
    rows = [source[name] for name in names for source in (first, now, given)]
    if (means := _means(rows, device)) is None:
        return Replicas({})
    # Summing in float32, where a device has nothing wider, leaves a few roundings.
    digit = torch.distributed.get_world_size() * np.finfo(np.float32).eps
    gaps = [float(np.linalg.norm(row - mean)) for row, mean in zip(rows, means, strict=True)]
    gaps = [gap * (gap > digit * float(np.linalg.norm(row))) for gap, row in zip(gaps, rows, strict=True)]
    gaps = add_over_ranks(gaps, device)
    moved = (float(np.linalg.norm(now[name] - first[name])) for name in names)
    figures = zip(names, moved, gaps[::3], gaps[1::3], gaps[2::3], strict=True)
    return Replicas(
        {
            name: Replica(
                apart / torch.distributed.get_world_size(),
                not at_first,
                way,
                not of_gradient and bool(given[name].any()),
            )
            for name, way, at_first, apart, of_gradient in figures
        }
    )


def _means(rows: list[Entries], device: torch.device) -> list[Entries] | None:
    """None unless all ranks have rows of the same lengths."""
    lengths = tuple(map(len, rows))
    if len(set(gather_from_ranks(hash(lengths)))) > 1:
        return None
    total = add_over_ranks(np.concatenate([np.zeros(1), *rows]).tolist(), device)
    return np.split(np.array(total[1:]) / torch.distributed.get_world_size(), np.cumsum(lengths, dtype=int))[:-1]

"""The problem of samples that see one another."""

from collections.abc import Iterator

from gradguard.constants import AGREEMENT
from gradguard.message import short
from gradguard.observation import Influence
from gradguard.report import Problem


def in_influence(seen: Influence) -> Iterator[Problem]:
    """Only the last output has to have a row for each sample. From there the change is traced back to its start."""
    level, start = max(AGREEMENT, seen.epsilon), len(seen.changes)
    if seen.changes and seen.changes[-1][1] > level:
        start = next(position for position, (_, change) in enumerate(seen.changes) if change > level / 2)
    for site, _ in seen.changes[start : start + 1]:
        yield Problem(
            "mixed",
            seen.parameters[site.module],
            f"One sample's output depends on other samples' inputs, first in or just before "
            f"{site.module or 'the root module'} ({short(site.location)}). "
            "Look for a missing batch_first=True, a wrong dim, or a view where a transpose was meant.",
        )

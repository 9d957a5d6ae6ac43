"""A report as JSON."""

from math import isfinite
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command loads no NumPy before the script has set its environment
    from gradguard.report import Report, Site


def _number(value: float) -> float | None:
    return value if isfinite(value) else None


def _site(site: "Site") -> dict[str, Any]:
    return {"module": site.module, "operation": site.operation, "location": site.location}


def as_json(report: "Report", most: int | None = None) -> dict[str, Any]:
    """Each list is cut to ``most`` items, and unknown figures become null."""
    broken = list(report.broken.items())[:most]
    return {
        "verdict": report.verdict,
        "step": report.step,
        "rank": report.rank,
        "distance": _number(report.distance),
        "error_bar": _number(report.error_bar),
        "smallest_fault": _number(report.smallest_fault),
        "reason": report.reason,
        "broken": {name: {"distance": _number(d), "error_bar": _number(e)} for name, (d, e) in broken},
        "culprits": [_site(site) for site in report.culprits[:most]],
        "candidates": [_site(site) for site in report.candidates[:most]],
        "cuts": [
            {**_site(cut), "parameters": list(cut.parameters[:most]), "share": _number(cut.share)}
            for cut in report.cuts[:most]
        ],
        "checked": list(report.checked[:most]),
        "unexercised": list(report.unexercised[:most]),
        "unresolved": list(report.unresolved[:most]),
        "notes": list(report.notes[:most]),
        "evidence": report.evidence,
    }


def as_posted(report: "Report", most: int | None = None) -> dict[str, Any]:
    problems = [{**vars(problem), "parameters": problem.parameters[:most]} for problem in report.problems]
    return {**as_json(report, most), "problems": problems}

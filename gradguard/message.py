"""A report in words."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import metadata
from math import isnan
from typing import Any, TypeAlias

# These classes print themselves through this module, so it cannot import them.
Cut: TypeAlias = Any
Report: TypeAlias = Any
Site: TypeAlias = Any

MOST_LISTED, FEW = 5, 3
_INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")


def describe(report: Report) -> str:
    problems = [f"  problem  {problem}" for problem in report.problems]
    if report.verdict == "inconclusive":
        return "\n".join([f"inconclusive{_when(report)}: {report.reason}", *problems])
    if report.verdict == "pass":
        return "\n".join(
            [
                summary(report),
                *problems,
                *(f"  cut      {text}" for text in describe_cuts(report.cuts)),
                *(f"  note     {note}" for note in report.notes),
            ]
        )
    rows = [f"  {label:<8} {text}" for label, text in failure_rows(report)]
    return "\n".join([headline(report), "", *rows, "", *next_steps(report)]).rstrip()


def summary(report: Report) -> str:
    text = (
        f"pass{_when(report)}: "
        f"distance {with_error(report.distance, report.error_bar)} over {count(len(report.checked), 'tensor')}"
    )
    text += f", {len(report.unexercised)} not exercised" if report.unexercised else ""
    text += f", {len(report.unresolved)} lost in rounding" if report.unresolved else ""
    return (
        text
        if isnan(report.smallest_fault)
        else f"{text}; a fault of {percent(report.smallest_fault)} would have shown"
    )


def headline(report: Report) -> str:
    return f"{report._workings.headline}{_when(report)}"


def failure_rows(report: Report) -> list[tuple[str, str]]:
    problems = [("problem", str(problem)) for problem in report.problems]
    if problems and not report.broken:
        return problems
    rows = _where(report.culprits)
    if not report.culprits and report._workings.locates:
        rows.append(("where", "the evidence does not single out a place"))
    rows += [
        ("library", f"That code is in {name}. Try a newer release, or tell its authors.")
        for name in libraries_of(report.culprits)
    ]
    rows += [("maybe", place(site)) for site in report.candidates[:MOST_LISTED]]
    rows.append(("what", report.reason))
    if report.broken:
        (worst, (distance, error_bar)), *others = report.broken.items()
        reach = f"{len(report.broken)} of {count(max(report._workings.sampled, len(report.broken)), 'tensor')}"
        figure = f"the worst is {worst}, distance {with_error(distance, error_bar)}"
        rows.append(("reaches", f"{reach}; {figure if report._workings.measured else f'the first is {worst}'}"))
        if others:
            rows.append(("", f"then {some_of([name for name, _ in others])}"))
    blamed = {site.location for site in report.culprits}
    rows += [("cut", text) for text in describe_cuts([cut for cut in report.cuts if cut.location not in blamed])]
    return rows + problems + [("note", note) for note in report.notes]


def _where(culprits: Sequence[Site]) -> list[tuple[str, str]]:
    """One line of code gets one row, however many modules run it."""
    modules: dict[Site, list[str]] = {}
    for site in culprits:
        modules.setdefault(replace(site, module=""), []).append(site.module or "the root module")
    rows = [("where", place(replace(site, module=some_of(names, FEW)))) for site, names in modules.items()]
    more = len(rows) - MOST_LISTED
    return [*rows[:MOST_LISTED], ("", f"and {more} more in report.culprits")] if more > 0 else rows


def some_of(names: Sequence[str], most: int = MOST_LISTED) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def next_steps(report: Report) -> list[str]:
    workings = report._workings
    remedy = f"If it is deliberate: {workings.usage.format(', '.join(workings.allow))}" if workings.allow else ""
    lines = [
        f"{workings.consequence} {remedy}".strip(),
        f"Evidence: {short(report.evidence)}" if report.evidence else "",
    ]
    return [line for line in lines if line]


def merged(cuts: Sequence[Cut]) -> list[Cut]:
    """One for each line of code, however many modules run it, with the largest share."""
    lines: dict[tuple[str, str], list[Cut]] = {}
    for cut in cuts:
        lines.setdefault((cut.operation, cut.location), []).append(cut)
    return [
        replace(
            same[0],
            module=some_of([cut.module or "the root module" for cut in same], FEW),
            parameters=tuple(dict.fromkeys(name for cut in same for name in cut.parameters)),
        )
        for same in lines.values()
    ]


def describe_cuts(cuts: Sequence[Cut]) -> list[str]:
    texts = [describe_cut(cut) for cut in merged(cuts)]
    return texts[:MOST_LISTED] + [f"and {len(texts) - MOST_LISTED} more in report.cuts"] * (len(texts) > MOST_LISTED)


def describe_cut(cut: Cut) -> str:
    reached = cut.parameters[0] if len(cut.parameters) == 1 else count(len(cut.parameters), "tensor")
    return f"{place(cut)} {effect_of(cut)} of {reached if cut.parameters else 'the layers before it'}"


def effect_of(cut: Cut) -> str:
    if isnan(cut.share):
        return "is a surrogate gradient, for a forward that is flat almost everywhere"
    if cut.makes_gradient:
        return "makes most of the gradient"
    return f"removes about {percent(cut.share)} of the gradient"


def place(site: Site) -> str:
    return str(replace(site, location=short(site.location)))


def short(path: str) -> str:
    """From the installed package, or from the working folder."""
    installed = _INSTALLED.split(path)
    return installed[-1] if installed[1:] else path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def libraries_of(sites: Sequence[Site]) -> list[str]:
    """The name and version of each installed library that one of these places lies in."""
    inside = (_INSTALLED.split(site.location) for site in sites)
    return list(dict.fromkeys(filter(None, (_library(*parts[-2:]) for parts in inside if parts[1:]))))


@lru_cache
def _library(before: str, location: str) -> str:
    file = location.rpartition(":")[0].replace(os.sep, "/")
    folders = [os.path.join(before, name) for name in ("site-packages", "dist-packages")]
    owners = (each for each in metadata.distributions(path=folders) if f"{file}," in (each.read_text("RECORD") or ""))
    return next((f"{owner.name} {owner.version}" for owner in owners), "")


def with_error(value: float, error: float) -> str:
    return f"{_number(value, 2)} ± {_number(error, 1)}"


def _number(value: float, digits: int) -> str:
    if value == 0 or not value < 1e-3:
        return f"{value:.{digits}g}"
    return f"{value:.{digits - 1}e}".replace("e-0", "e-")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"


def _when(report: Report) -> str:
    step = "" if report.step is None else f" at step {report.step}"
    return step if report.rank is None else f"{step} on rank {report.rank}"

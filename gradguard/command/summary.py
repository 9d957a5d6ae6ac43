"""The table and the exit status of ``gradguard check``."""

from gradguard.hosts.script.ledger import Ledger, Row

PASS, FAIL, NO_VERDICT = 0, 1, 3


def status_of(ledger: Ledger, *, has_crashed: bool) -> int:
    verdicts = {row.verdict for row in ledger.rows.values()}
    return FAIL if "fail" in verdicts else PASS if verdicts == {"pass"} and not has_crashed else NO_VERDICT


def table_of(ledger: Ledger) -> str:
    if not ledger.rows:
        return "gradguard: no verdict. The script has called no backward pass that the guard could see."
    rows = [("loss", "verdict", "checks", "coverage", "a check takes"), *map(_cells, ledger.rows.values())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if kinds := dict.fromkeys(problem.kind for report in ledger if report for problem in report.problems):
        lines.append(f"Problems with the update, as warned of above: {', '.join(kinds)}. --problems fail fails them.")
    return "\n".join(lines)


def _cells(row: Row) -> tuple[str, ...]:
    coverage = f"{len(row.checked)} of {len(row.tensors)} tensors" if row.tensors else "none"
    steps = f", or {row.seconds / row.step_seconds:.3g} steps" if row.step_seconds else ""
    cost = f"{row.seconds:.2g} s{steps}" if row.seconds else "-"
    return row.loss, row.verdict, str(len(row.verdicts)), coverage, cost

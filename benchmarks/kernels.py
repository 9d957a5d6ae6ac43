"""What a check sees in kernels that exist only in 16 bits, and how often it troubles correct 16-bit models."""

from collections import Counter
from itertools import product

import torch

from benchmarks.measure import header, row
from gradguard import GradGuard
from tests.helpers import batches, first_report, fit
from tests.opaque import FORMULAS, KINKED, around, lost_tail, too_large
from tests.test_zoo import FLOAT32_ONLY
from tests.zoo.healthy import HEALTHY

TRIALS, ROWS, STEPS, EVERY = 10, 512, 400, 19


def kernel_faults() -> None:
    faults = {"2% too large": too_large(0.02), "3%": too_large(0.03), "5%": too_large(0.05), "5% tail": lost_tail(0.05)}
    header("Kernel", *faults)
    for name in FORMULAS | KINKED:
        named = Counter[str]()
        for (label, fault), seed in product(faults.items(), range(TRIALS)):
            torch.manual_seed(seed)
            report = first_report(around(name, fault), batches(1, ROWS, seed), {"precision": "bf16-mixed"})
            named[label] += [site.module for site in report.culprits] == ["middle"]
        row(name, *(named[label] for label in faults))


def sixteen_bit_soak() -> None:
    verdicts, zoo = Counter[str](), [case for case in HEALTHY if case.name not in FLOAT32_ONLY]
    for seed, precision in enumerate(("bf16-mixed", "bf16-mixed", "bf16-true")):
        torch.manual_seed(seed)
        runs = [(name, around(name), batches(STEPS, 64, seed)) for name in FORMULAS | KINKED]
        runs += [(case.name, case.build(), case.batches(STEPS)) for case in zoo if precision == "bf16-mixed"]
        for name, module, data in runs:
            guard = GradGuard(every_n_steps=EVERY, on_failure="warn", evidence=False)
            fit(module, guard, data=data, precision=precision)
            verdicts.update(found := Counter(report.verdict for report in guard.reports))
            if set(found) != {"pass"}:
                print(name, precision, dict(found))
    header("Checks", "Fail", "Inconclusive")
    row(verdicts.total(), verdicts["fail"], verdicts["inconclusive"])

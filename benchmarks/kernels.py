"""What a check sees in kernels that exist only in 16 bits, and how often it troubles correct 16-bit models."""

from collections import Counter
from functools import partial
from itertools import product

import torch

from benchmarks.measure import header, row
from gradguard import GradGuard
from tests.helpers import batches, first_report, fit
from tests.opaque import FORMULAS, KINKED, around, lost_tail, too_large
from tests.test_zoo import FLOAT32_ONLY, Lit
from tests.zoo.healthy import HEALTHY

TRIALS, ROWS, STEPS, EVERY = 10, 512, 420, 14


def kernel_faults() -> None:
    faults = {f"{share:.0%} too large": partial(too_large, share) for share in (0.02, 0.03, 0.05)}
    faults["A lost tail of 5%"] = partial(lost_tail, 0.05)
    header("Kernel", *faults)
    for name in FORMULAS | KINKED:
        named = Counter[str]()
        for (label, fault), seed in product(faults.items(), range(TRIALS)):
            torch.manual_seed(seed)
            report = first_report(around(name, fault()), batches(1, ROWS, seed), {"precision": "bf16-mixed"})
            named[label] += [site.module for site in report.culprits] == ["middle"]
        row(name, *(named[label] for label in faults))


def sixteen_bit_soak() -> None:
    verdicts, zoo = Counter[str](), [case for case in HEALTHY if case.name not in FLOAT32_ONLY]
    for seed, precision in enumerate(("bf16-mixed", "bf16-mixed", "bf16-true")):
        torch.manual_seed(seed)
        runs = [(name, around(name), batches(STEPS, 64, seed)) for name in FORMULAS | KINKED]
        for case in zoo if precision == "bf16-mixed" else ():
            generator = torch.Generator().manual_seed(seed)
            runs.append((case.name, Lit(case.build()), [case.batch(generator) for _ in range(STEPS)]))
        for name, module, data in runs:
            guard = GradGuard(every_n_steps=EVERY, on_failure="warn", evidence=False)
            # oneDNN's LSTM needs a CPU with bfloat16.
            with torch.backends.mkldnn.flags(name != "stateful_rnn", allow_tf32=None, fp32_precision=None):
                fit(module, guard, data=data, precision=precision)
            verdicts.update(found := Counter(report.verdict for report in guard.reports))
            if set(found) != {"pass"}:
                print(name, precision, dict(found))
    header("Checks", "Fail", "Inconclusive")
    row(verdicts.total(), verdicts["fail"], verdicts["inconclusive"])

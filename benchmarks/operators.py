"""Run ``check_function`` on PyTorch's own operator samples, as they are and with a backward that is 1% too large.

python -m benchmarks.operators [--samples N] [NAME ...]
"""

import argparse
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import gradguard


class OnePercentOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad * 1.01


def spoiled(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: tree_map_only(
        torch.Tensor, lambda t: OnePercentOff.apply(t) if t.requires_grad else t, fn(*inputs)
    )


def as_function(op: Any, sample: Any) -> tuple[Callable[..., Any], list[torch.Tensor]]:
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    slots = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def fn(*inputs: torch.Tensor) -> Any:
        given = dict(zip(slots, inputs, strict=True))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        result = op.gradcheck_wrapper(op.get_op(), *args, **kwargs)
        return sample.output_process_fn_grad(result) if sample.output_process_fn_grad else result

    return fn, [leaves[slot] for slot in slots]


def reports(op: Any, count: int) -> Iterator[tuple[gradguard.Report, Callable[..., Any], list[torch.Tensor]]]:
    """Samples that are refused as bad input, such as empty ones, are passed over."""
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs("cpu", torch.float32, requires_grad=True), 10 * count):
        fn, inputs = as_function(op, sample)
        try:
            yield gradguard.check_function(fn, *inputs), fn, inputs
        except (TypeError, ValueError):
            continue
        except RuntimeError as error:
            yield gradguard.Report("inconclusive", reason=f"raised {error}"), fn, inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=5, help="per operator; all of them must pass")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    correct, faulty = Counter[str](), Counter[bool]()
    for op in op_db:
        if not op.supports_autograd or torch.float32 not in op.supported_backward_dtypes("cpu"):
            continue
        if args.names and op.full_name not in args.names:
            continue
        results = list(itertools.islice(reports(op, args.samples), args.samples))
        if not results:
            print(f"{op.full_name}: every sample is refused as bad input")
            correct["refused"] += 1
            continue
        worst, _, inputs = min(results, key=lambda result: ("fail", "inconclusive", "pass").index(result[0].verdict))
        correct[worst.verdict] += 1
        if not worst:
            print(
                f"{op.full_name} on {[tuple(x.shape) for x in inputs]}: {' '.join(str(worst).split())[:300]}",
                flush=True,
            )
        for _, fn, inputs in [result for result in results if result[0] and result[0].checked][-1:]:
            report = gradguard.check_function(spoiled(fn), *inputs)
            faulty[report.verdict == "fail"] += 1
            if report.verdict != "fail":
                print(f"{op.full_name}, 1% off: {report}", flush=True)
    print(f"As they are: {correct['pass']} of {correct.total()} operators pass ({dict(correct)})")
    print(f"1% off: {faulty[True]} of {faulty.total()} fail")


if __name__ == "__main__":
    main()

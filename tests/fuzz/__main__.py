"""Check random models and their faulty twins, and print the seed of each wrong result."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.fuzz.totals import missed_targets, totals
from tests.fuzz.trial import quiet_trial


def results_of(run, seeds, jobs):
    if jobs == 1:
        yield from map(run, seeds)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(run, seeds)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, metavar="SEED", help="run these alone, and print everything")
    parser.add_argument("--start", type=int, default=0, help="the first seed (default: %(default)s)")
    parser.add_argument("--pairs", type=int, default=2000, help="the number of seeds (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes (default: %(default)s)")
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if min(arguments.pairs, arguments.jobs) < 1:
        parser.error("--pairs and --jobs must be at least 1")

    run = partial(quiet_trial, accelerator=arguments.accelerator, explain=bool(arguments.seeds))
    seeds = arguments.seeds or range(arguments.start, arguments.start + arguments.pairs)
    results, began = [], time.perf_counter()
    for result in results_of(run, seeds, arguments.jobs):
        results.append(result)
        if result.account:
            print(result.account)
        if result.wrong or result.account:
            print(result, flush=True)
    print(f"\n{len(results)} pairs in {time.perf_counter() - began:.0f} s", *totals(results), sep="\n")
    return 1 if missed_targets(results) else 0


if __name__ == "__main__":
    sys.exit(main())

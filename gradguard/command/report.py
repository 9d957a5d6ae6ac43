"""``gradguard report``: the dashboard as one HTML file."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

DEFAULT_FILE = "gradguard-report.html"


def add_to(subparsers: Any) -> None:
    purpose = "write the dashboard as one HTML file"
    parser = subparsers.add_parser("report", help=purpose, description=f"Read TensorBoard's logs, and {purpose}.")
    parser.add_argument("log_dir", metavar="LOG_DIR", help="what you would give to tensorboard --logdir")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, default=DEFAULT_FILE, help="default: %(default)s")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from gradguard.dashboard import logs, overview, page

    try:
        records, now = logs.read(arguments.log_dir), time.time()
        if not records:
            raise ValueError(
                f"no guarded run has logged under {arguments.log_dir}. A guard logs there through a TensorBoardLogger "
                'in Lightning, report_to="tensorboard" in Hugging Face\'s Trainer, log_dir= in a LoopGuard, '
                "or the --log-dir of gradguard run."
            )
        rows = overview.rows(records)
        arguments.output.write_text(page.standalone(rows, records, now), encoding="utf-8")
    except (OSError, ValueError, ImportError) as error:  # fsspec imports the driver of an address
        print(f"gradguard report: {error}", file=sys.stderr)
        return 1
    for row in rows:
        print(f"{row['state']:<20}  {row['name'] if row['name'].isprintable() else ascii(row['name'])}")
    print(f"Wrote {arguments.output}")
    return 0

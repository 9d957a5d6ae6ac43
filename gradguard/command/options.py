"""The options of ``GradGuard`` that can be typed. They are checked here, since the script has to start first there."""

import argparse
import math
import os
import re
from collections.abc import Callable
from typing import Any

from gradguard.outputs.webhook import Webhook

PROBLEMS = ("stale", "dropped", "altered", "unoptimized", "stalled", "diverged", "mixed", "misapplied")


def _number(kind: Callable[[str], Any], holds: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := kind(text.strip())):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, but got {text!r}")

    return parse


def _share(text: str) -> float:
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _glob(text: str) -> str:
    """A name is made of attributes and keys, with dots between them."""
    outside = re.sub(r"\[!?.[^]]*\]", "x", text)
    if "," in outside or (" " in outside and "*" in outside):
        reason = "Give the option once for each glob, in quotes"
    elif not text or text != text.strip() or text.startswith(".") or text.endswith(".") or ".." in text:
        reason = "No name is empty, or begins or ends with a dot or a space"
    elif re.search(r"""[\[\]\\^$|(){}'"]""", outside):
        reason = "A glob has *, ? and [seq], and is no regular expression"
    else:
        return text
    raise argparse.ArgumentTypeError(f"{text!r} cannot match. {reason}, as in 'encoder.*'")


def _allowed(text: str) -> str:
    if text.startswith("problem:") and text.removeprefix("problem:").strip() not in PROBLEMS:
        raise argparse.ArgumentTypeError(f"what follows 'problem:' must be one of {', '.join(PROBLEMS)}")
    return text if ":" in text else _glob(text)


def _webhook(url: str) -> Webhook:
    try:
        return Webhook(url)
    except ValueError as error:  # argparse would quote the secret
        raise argparse.ArgumentTypeError(str(error)) from None


def _folder(text: str) -> str:
    if "://" in text:
        return text
    path = parent = os.path.abspath(os.path.expanduser(text))
    while not os.path.exists(parent):
        parent = os.path.dirname(parent)
    if not (text and os.path.isdir(parent) and os.access(parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text!r} is no folder that can be written")
    return path


def _json_file(text: str) -> str:
    """``--json train.py config.py`` has lost a word, and must not cost the script."""
    path = os.path.abspath(os.path.expanduser(text))
    if os.path.isdir(path) or path.endswith(".py") or not os.path.isdir(os.path.dirname(path)):
        raise argparse.ArgumentTypeError(f"needs a file for the reports, in a folder that exists, but got {text!r}")
    return path


def add_options(parser: argparse.ArgumentParser) -> list[str]:
    """Returns the names of those that go to the guard."""
    whole = _number(int, lambda value: value >= 1, "a whole number of at least 1")
    share = _number(_share, lambda value: 0 < value <= 1, "a share above 0 and at most 1, such as 0.01 or 1%")
    seconds = _number(float, lambda value: 0 < value <= math.inf, "a number of seconds above 0")
    switch, many = {"action": argparse.BooleanOptionalAction}, {"action": "append"}
    known: dict[str, tuple[str, dict[str, Any]]] = {
        "every-n-steps": ("check every Nth backward pass; by default 0, 3, 15 and then rarely", {"type": whole}),
        "max-overhead": ("the share of training time for checks; default 0.01", {"type": share, "metavar": "SHARE"}),
        "max-seconds": ("the time limit of one check", {"type": seconds}),
        "on-failure": ("raise an error, end the script, or go on", {"choices": ("raise", "stop", "warn")}),
        "cuts": ("what a detach or the like gives", {"choices": ("warn", "fail")}),
        "problems": ("what a gradient that goes astray gives", {"choices": ("warn", "fail")}),
        "independent-samples": ("samples of a batch must not see one another", switch),
        "include": ("check only these parameters; repeatable", {"type": _glob, "metavar": "GLOB", **many}),
        "exclude": ("do not check these; repeatable", {"type": _glob, "metavar": "GLOB", **many}),
        "max-tensors": ("the most tensors in one check", {"type": whole}),
        "allow": ("a class, module glob, file.py:LINE or problem:KIND", {"type": _allowed, "metavar": "WHAT", **many}),
        "alerts": ("a Slack or Mattermost webhook; repeatable", {"type": _webhook, "metavar": "URL", **many}),
        "watch-nonfinite": ("look for NaN in every gradient; on by default", switch),
        "evidence": ("where a failure writes its batch and weights", {"type": _folder, "metavar": "FOLDER"}),
    }
    for name, (purpose, how) in known.items():
        how = {"metavar": "N", **how} if "type" in how else how
        parser.add_argument(f"--{name}", help=purpose, default=argparse.SUPPRESS, **how)
        if "-" in name and "type" in how:  # as GradGuard spells it, and as Hugging Face's users are used to
            parser.add_argument(f"--{name.replace('-', '_')}", help=argparse.SUPPRESS, default=argparse.SUPPRESS, **how)
    none = {"action": "store_false", "dest": "evidence", "default": argparse.SUPPRESS}
    parser.add_argument("--no-evidence", help="write none", **none)  # type: ignore[arg-type]
    parser.add_argument("--log-dir", type=_folder, metavar="FOLDER", help="for the dashboard and the evidence")
    parser.add_argument("--json", type=_json_file, metavar="FILE", help="write the reports to this file")
    parser.add_argument("--parent", help=argparse.SUPPRESS)
    return [name.replace("-", "_") for name in known]

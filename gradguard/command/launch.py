"""``gradguard run`` and ``gradguard check``: guard a script that is not edited."""

import argparse
import os
import sys
import threading
import traceback
from contextlib import ExitStack
from functools import partial
from typing import Any

from gradguard.command.options import add_options
from gradguard.command.script import Script, remove_our_frames, show_as_python_would
from gradguard.command.summary import status_of, table_of
from gradguard.hosts.script.request import Request, WrongOption
from gradguard.hosts.script.watch import Watch

_PURPOSES = {
    "run": ("guard a training script, with no edit", "It exits as the script does."),
    "check": (
        "end a script once its early checks have their verdicts",
        "It exits with 0 for a pass, 1 for a failure, and 3 for no verdict.",
    ),
}


def add_to(subparsers: Any) -> None:
    for name, (purpose, status) in _PURPOSES.items():
        usage = f"gradguard {name} [options] (SCRIPT | -m MODULE) [ARGS ...]"
        description = f"{purpose.capitalize()}. Everything after the script belongs to the script. {status}"
        parser = subparsers.add_parser(name, help=purpose, usage=usage, description=description, allow_abbrev=False)
        names = add_options(parser)
        parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
        parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
        parser.set_defaults(run=partial(launch, parser, name, names))


def launch(parser: argparse.ArgumentParser, command: str, names: list[str], arguments: argparse.Namespace) -> int:
    words = arguments.script[arguments.script[:1] == ["--"] :]
    if not words:
        parser.error("name a script, or a module after -m")
    try:
        script = Script.named(words[0], words[1:], is_module=arguments.is_module)
    except ValueError as error:
        parser.error(str(error))
    options = {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}
    flags = [word for word in arguments.words[: -len(arguments.script)] if word != "-m"]
    if command == "check":
        options["on_failure"] = "raise"
    request = Request(options, arguments.log_dir, arguments.json, flags, is_preflight=command == "check")
    watch = Watch(request, arguments.parent)
    try:
        return _check(script, watch, is_child=bool(arguments.parent)) if command == "check" else _run(script, watch)
    except WrongOption as error:
        parser.exit(2, f"gradguard {command}: error: --{error}\n")
    except BaseException:
        show_as_python_would()
        raise


def _run(script: Script, watch: Watch) -> int:
    """A thread that outlives the script may be training. The guard is then closed at exit."""
    with ExitStack() as closing:
        closing.enter_context(watch)
        script.run()
        if watch.preflight is None and any(not each.daemon for each in threading.enumerate()[1:]):
            closing.pop_all()
    return 0


def _check(script: Script, watch: Watch, *, is_child: bool) -> int:
    preflight, has_crashed = watch.preflight, False
    assert preflight is not None

    def exit_at_once() -> None:
        watch.close()
        status = _conclude(watch, has_crashed=False, is_child=is_child)
        preflight.restore_files()
        sys.stdout.flush()
        os._exit(status)

    preflight.exit_at_once = exit_at_once
    try:
        _run(script, watch)
    except (WrongOption, KeyboardInterrupt):
        raise
    except SystemExit as error:
        if has_crashed := bool(error.code):
            print(f"gradguard: the script has exited with {error.code}", file=sys.__stderr__)
    except Exception as error:
        has_crashed = True
        remove_our_frames(error, set())
        is_ours = type(error).__name__ == "BrokenGradientError"
        if watch.ledger.is_first_rank or not is_ours:
            traceback.print_exception(error.with_traceback(None) if is_ours else error, file=sys.__stderr__)
    return _conclude(watch, has_crashed=has_crashed, is_child=is_child)


def _conclude(watch: Watch, *, has_crashed: bool, is_child: bool) -> int:
    status = status_of(watch.ledger, has_crashed=has_crashed)
    if is_child:  # a launcher would end the other ranks, and its own process gives the verdict
        return int(has_crashed)
    if watch.ledger.is_first_rank:
        if watch.preflight is not None and watch.preflight.stopped_at:
            print(f"gradguard: the script was ended before it wrote {watch.preflight.stopped_at}", file=sys.__stderr__)
        print(f"\n{table_of(watch.ledger)}", file=sys.__stderr__)
    return status

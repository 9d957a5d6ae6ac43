"""Keep signal handlers, which may save a checkpoint, from seeing the middle of a replay."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from gradguard.errors import Abort, Trouble


class Interrupted(Abort):
    def __init__(self) -> None:
        super().__init__("the check was interrupted.", Trouble.TIME)


@contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Deliver signals when the block ends. Yields a function that says if one asks the process to end."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    handlers = {number: handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))}
    waiting: dict[int, None] = {}

    def postpone(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in waiting:
            raise Interrupted  # a second Ctrl-C does not wait for the replay
        waiting[number] = None

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield lambda: signal.SIGINT in waiting or signal.SIGTERM in waiting
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in waiting:
            signal.raise_signal(pending)

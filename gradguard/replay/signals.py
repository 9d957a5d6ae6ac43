"""Keep signal handlers, which may save a checkpoint, from seeing the middle of a replay."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from gradguard.errors import Abort


class Interrupted(Abort):
    pass


@contextmanager
def deferring_signals() -> Iterator[Callable[[], None]]:
    """Deliver signals when the block ends. Yields a function that cuts the block short if one is waiting."""
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    handlers = {number: handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))}
    waiting: dict[int, None] = {}

    def postpone(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in waiting:
            raise Interrupted("the check was interrupted")  # a second Ctrl-C does not wait for the replay
        waiting[number] = None

    def give_way() -> None:
        if signal.SIGINT in waiting or signal.SIGTERM in waiting:
            raise Interrupted("the check was interrupted")

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield give_way
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for pending in waiting:
            signal.raise_signal(pending)

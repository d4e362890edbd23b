"""Saving finished work on the way out, whatever signals arrive."""

import signal
import threading
from collections.abc import Callable


def work_then_save(work: Callable[[], None], save: Callable[[], None]) -> None:
    """SIGTERM and Ctrl-C stop `work`, but wait for `save`. Handlers that the caller installed are left alone.

    A signal during the save is the usual case under torchrun, which sends its own after the scheduler's, or after
    another rank's error. This is no context manager, since a signal could then land between the block and its exit.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = (signal.SIG_DFL, signal.default_int_handler)
    previous = {number: handler for number in numbers if (handler := signal.getsignal(number)) in usual}
    received: list[int] = []
    saving = False

    def handle(number: int, _: object) -> None:
        received.append(number)
        if not saving:
            raise KeyboardInterrupt

    try:
        for number in previous:
            signal.signal(number, handle)
        work()
    finally:
        saving = True
        try:
            save()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            if received:
                signal.raise_signal(received[0])

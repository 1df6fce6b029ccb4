"""Lets Ctrl-C and SIGTERM wait for the end of the step, so that the run can save where it stands."""

import signal
import threading
from typing import Any


class Stopped(KeyboardInterrupt):
    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.signal = number


class Signals:
    """Notes the first signal. A second one stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self.handlers: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self.handlers = {n: signal.signal(n, self.note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def note(self, number: int, frame: object) -> None:
        if self.received:
            raise self.stop("Stopped. --resume goes on from the last checkpoint.")
        self.received = number

    def stop(self, message: str) -> Stopped:
        return Stopped(message, self.received)

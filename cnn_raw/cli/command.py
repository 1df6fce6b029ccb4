"""Runs a command, and turns what it raises into a message and an exit status."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Sequence

from cnn_raw.cli.parser import Parser
from cnn_raw.errors import UserError
from cnn_raw.recipes.user_code import users_traceback


def run(
    parser: Parser, command: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None = None
) -> int:
    """Returns the command's status; 2 for a user's mistake; 128 + the signal when it is stopped."""
    try:
        return command(parser.parse_args(argv)) or 0
    except SystemExit as stop:  # --help
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return 128 + getattr(stop, "signal", signal.SIGINT)
    except BrokenPipeError:  # as in `| head`; Python's last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        print(message, file=sys.stderr)
        return 2


def explain(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of ours, which keeps its traceback."""
    if isinstance(error, UserError):
        return "error: " + " ".join(str(error).splitlines())
    if own := users_traceback(error):
        return own
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"error: {where}{error.strerror or error}. Check the path, its permissions and the free space"
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return "error: out of memory. Use a smaller --batch_size or --image_size"
    return None

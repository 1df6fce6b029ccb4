"""The flag parser."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags
from absl.flags import argparse_flags

from cnn_raw.errors import UserError


class Parser(argparse_flags.ArgumentParser):
    """absl's parser, with `--flagfile`. It takes `--batch_size` and `--batch-size`, and raises UserError."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(
            prog=f"cnn-raw {command}".strip(),
            description=description,
            allow_abbrev=False,
            inherited_absl_flags=flags.FlagValues(),  # the global flags hold other libraries' names
        )

    def parse_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        known = self._option_string_actions
        known.update({"--" + name[2:].replace("_", "-"): known[name] for name in known if "_" in name})
        try:
            parsed, extra = self.parse_known_args(args, namespace)
        except flags.Error as error:
            self.error(str(error))
        if extra:
            close = difflib.get_close_matches(extra[0].split("=")[0], known, 1, 0.7)
            self.error(f"unknown argument {extra[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help")


def positive(text: str) -> int:
    """The `type` of a flag that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)

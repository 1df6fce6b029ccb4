"""Flags that several commands take."""

import argparse
import dataclasses
import re
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

import cnn_raw
from cnn_raw.cli import Parser, positive
from cnn_raw.errors import UserError
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.kinds import SWITCH
from cnn_raw.recipes.recipe import SETTINGS, parse_setting
from cnn_raw.recipes.references import follow
from cnn_raw.records.folder import RunFolder

if TYPE_CHECKING:
    from cnn_raw.experiment.run import Run


def add_recipe_flags(parser: Parser, skip: Collection[str] = ()) -> None:
    """A flag for each recipe field. One that is not given stays out of the parsed flags."""
    group = parser.add_argument_group("recipe fields (the default is the recipe's own value)")
    for field in dataclasses.fields(Recipe):
        if field.name not in SETTINGS or field.name in skip:
            continue
        name, kind = field.name, SETTINGS[field.name]
        bare: dict[str, Any] = {} if kind.bare is None else {"nargs": "?", "const": kind.bare}
        group.add_argument(
            f"--{name}",
            type=partial(setting, name),
            default=argparse.SUPPRESS,
            metavar=kind.metavar,
            help=field.metadata["help"].replace("%", "%%"),
            **bare,
        )
        if kind is SWITCH:
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            group.add_argument(f"--no{name}", f"--no_{name}", dest=name, action="store_false", **hidden)


def setting(name: str, text: str) -> Any:
    try:
        return parse_setting(name, text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def recipe_changes(flags: argparse.Namespace) -> dict[str, Any]:
    """The recipe fields that the user set, for `Recipe.replace`. A `file.py:NAME` is loaded here."""
    return {
        name: follow(value) if SETTINGS[name].code and isinstance(value, str) and ":" in value else value
        for name, value in vars(flags).items()
        if name in SETTINGS
    }


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", text.lower()):
        raise argparse.ArgumentTypeError(f"needs auto, cpu, gpu or gpu:N, not {text!r}")
    return text.lower()


def add_machine_flags(parser: Parser, *, training: bool = False) -> None:
    """--device and --kernels; for training, --replicas and --eager too."""
    add = parser.add_argument
    add("--device", type=device, default="auto", help="auto (a GPU if there is one), cpu, gpu or gpu:N")
    add("--kernels", choices=("auto", "plain"), default="auto", help="plain turns the fast CPU kernels off")
    if training:
        add("--replicas", type=positive, metavar="N", help="split each batch over N devices (default: 1)")
        add("--eager", action="store_true", help="run uncompiled, so that a debugger stops inside a layer")


def add_trust_flag(parser: Parser) -> None:
    parser.add_argument("--trust_code", action="store_true", help="execute the user code that a run holds")


def run_parser(command: str, description: str | None, *, scores: bool = False) -> Parser:
    """Takes RUN and what `open_run` needs; with `scores`, the choice of labelled images too."""
    parser = Parser(command, description)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder that train wrote")
    if scores:
        add("--data", metavar="NAME|PATH", help="other labelled images (default: the run's own data)")
        add("--split", choices=("test", "val", "train"), help="default: test, or val where there is none")
    add_machine_flags(parser)
    add_trust_flag(parser)
    return parser


def open_run(flags: argparse.Namespace) -> "Run":
    RunFolder(flags.run).require_run()  # a wrong path need not wait for TensorFlow
    return cnn_raw.load_run(
        flags.run, trust_code=flags.trust_code, kernels=flags.kernels, device=flags.device
    )

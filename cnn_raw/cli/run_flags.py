"""The flags of the commands that open a run. Imports no TensorFlow until the run is opened."""

import argparse
from typing import TYPE_CHECKING

import cnn_raw
from cnn_raw import cli
from cnn_raw.records.folder import RunFolder

if TYPE_CHECKING:
    from cnn_raw.engine.run import Run


def run_parser(command: str, description: str | None, *, scores: bool = False) -> cli.Parser:
    """Takes RUN and what `open_run` needs; with `scores`, the choice of labelled images too."""
    parser = cli.Parser(command, description)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder that train wrote")
    if scores:
        add("--data", metavar="NAME|PATH", help="other labelled images (default: the run's own data)")
        add("--split", choices=("test", "val", "train"), help="default: test, or val where there is none")
    cli.add_machine_flags(parser)
    cli.add_trust_flag(parser)
    return parser


def open_run(flags: argparse.Namespace) -> "Run":
    RunFolder(flags.run).require_run()  # a wrong path need not wait for TensorFlow
    return cnn_raw.load_run(
        flags.run, trust_code=flags.trust_code, kernels=flags.kernels, device=flags.device
    )

"""Scores a run: loss, accuracy with its interval, precision, recall and F1 by class, and confusion."""

import argparse
import sys
from collections.abc import Sequence

from cnn_raw import cli
from cnn_raw.cli.options import open_run, run_parser


def evaluate(flags: argparse.Namespace) -> None:
    run = open_run(flags)
    from cnn_raw.analysis.evaluation import evaluate_run

    print(evaluate_run(run, flags.data, split=flags.split, tta=flags.tta))


def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("evaluate", __doc__, scores=True)
    parser.add_argument("--tta", action="store_true", help="also score several views of each image")
    return cli.run(parser, evaluate, argv)


if __name__ == "__main__":
    sys.exit(main())

"""Draws a run's figures, and writes one self-contained report.html that holds them all."""

import argparse
import sys
from collections.abc import Sequence

from cnn_raw import cli
from cnn_raw.cli.options import open_run, run_parser
from cnn_raw.text import printable


def report(flags: argparse.Namespace) -> None:
    run = open_run(flags)
    from cnn_raw.analysis.report_page import write_report

    page = write_report(run, flags.out, data=flags.data, split=flags.split)
    print(printable(f"Wrote {page}, and each figure as a file in {page.parent / 'figures'}"))


def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("report", __doc__, scores=True)
    parser.add_argument("--out", metavar="DIR", help="where to write (default: the run folder)")
    return cli.run(parser, report, argv)


if __name__ == "__main__":
    sys.exit(main())

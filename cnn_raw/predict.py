"""Classifies photos of any size, folders of them, or the rows of a pixel CSV."""

import argparse
import sys
from collections.abc import Sequence

from cnn_raw import cli
from cnn_raw.cli.options import open_run, run_parser
from cnn_raw.errors import UserError
from cnn_raw.text import printable


def predict(flags: argparse.Namespace) -> None:
    from cnn_raw.analysis.prediction import predict_files, require_replaceable

    kaggle = flags.format == "kaggle"
    if kaggle and flags.top > 1:
        raise UserError("a Kaggle submission holds one label an image. Leave out --top or --format kaggle")
    if flags.output is not None:
        require_replaceable(flags.output)  # before the work, not after it
    predictions = predict_files(open_run(flags), flags.inputs, top=flags.top, tta=flags.tta)
    for note in predictions.notes:  # a submission on standard output must stay a clean CSV
        print(printable(note), file=sys.stderr if kaggle and flags.output is None else sys.stdout)
    if flags.output is not None:
        predictions.save(flags.output, kaggle=kaggle)
        print(printable(f"Wrote {len(predictions.inputs):,} predictions to {flags.output}"))
    else:
        print(predictions.csv(kaggle=True, for_terminal=True).removesuffix("\n") if kaggle else predictions)


def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("predict", __doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="an image, a folder, a table, an array or a Parquet file")
    add("--output", metavar="F.csv", help="write a CSV in place of printing a table")
    add("--format", choices=("table", "kaggle"), default="table", help="kaggle gives ids and labels")
    add("--top", type=cli.positive, default=1, metavar="K", help="give the K likeliest classes")
    add("--tta", action="store_true", help="average several views of each image")
    return cli.run(parser, predict, argv)


if __name__ == "__main__":
    sys.exit(main())

"""Writes a run as one model, from pixels to probabilities, that carries its normalizer and class names."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.errors import UserError

FORMATS = ("saved_model", "tflite", "onnx")


def export(flags: argparse.Namespace) -> None:
    suffix = flags.output.suffix[1:].lower()
    kind = flags.format or (suffix if suffix in FORMATS else "saved_model")
    if suffix in FORMATS and suffix != kind:
        raise UserError(f"--format is {kind}, but --output ends in .{suffix}. Make the two agree")
    run = options.open_run(flags)
    from cnn_raw.experiment.export import export_run

    difference = export_run(run, kind, flags.output)
    shape = ", ".join(map(str, run.input_shape))
    print(f"Wrote {flags.output}: uint8 images [N, {shape}] to probabilities [N, {len(run.class_names)}].")
    print(f"Loaded in its own runtime, it differs from the run by at most {difference:.1e}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("export", __doc__)
    parser.add_argument("run", metavar="RUN", help=options.RUN_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="PATH", help="a new file or folder")
    parser.add_argument("--format", choices=FORMATS, help="default: the ending of --output, else saved_model")
    options.add_code_flags(parser, opens=True)
    parser.set_defaults(kernels="plain", device="cpu")
    return cli.run(parser, export, argv)


if __name__ == "__main__":
    sys.exit(main())

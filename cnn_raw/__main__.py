"""Train convolutional networks in low-level TensorFlow. `cnn-raw COMMAND --help` lists a command's flags."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from cnn_raw import __version__, cli

COMMANDS = {
    "train": "train a recipe and write a run folder",
    "evaluate": "score a run, class by class",
    "predict": "classify images, folders or a pixel CSV",
    "describe": "show a recipe's layers and a data set's contents",
    "report": "draw a run's figures and its report page",
    "check": "check the gradients and variables of a recipe",
    "compare": "train recipes over seeds and compare them",
    "export": "write a SavedModel, TFLite or ONNX model",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in COMMANDS:
        return importlib.import_module(f"cnn_raw.{words[0]}").main(words[1:])
    parser = cli.Parser("", __doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "commands:\n" + "\n".join(f"  {name:10}{job}" for name, job in COMMANDS.items())
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    return cli.run(parser, lambda flags: None, words[:1] or ["--help"])


if __name__ == "__main__":
    sys.exit(main())

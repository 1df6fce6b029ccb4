"""Checks a recipe's math before you train it. On a fault it names the layer or variable, and exits 1."""

import argparse
import sys
import textwrap
from collections.abc import Sequence

from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.recipes import resolve


def check(flags: argparse.Namespace) -> int:
    (recipe,) = options.with_flags(flags, resolve(flags.recipe))
    from cnn_raw.analysis.checks import check_recipe

    failed = 0
    for claim, faults in check_recipe(recipe, kernels=flags.kernels):
        print(f"{'skip' if faults is None else 'FAIL' if faults else 'ok':6}{claim}", flush=True)
        for fault in faults or ():
            print(textwrap.indent(fault, " " * 8))
        failed += bool(faults)
    print(f"{recipe.name} fails {failed} of the checks." if failed else f"{recipe.name} passes.")
    return int(failed > 0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("check", __doc__)
    add = parser.add_argument
    add("--recipe", default="raw", metavar="NAME|FILE:NAME", help="a preset, or your own (default: raw)")
    add("--kernels", choices=("auto", "plain"), default="auto", help="plain skips the fast CPU kernels")
    options.add_recipe_flags(parser)
    return cli.run(parser, check, argv)


if __name__ == "__main__":
    sys.exit(main())

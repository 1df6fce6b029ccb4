"""Trains recipes on the same seeds and validation images, and says whether they differ."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.errors import UserError
from cnn_raw.figures import make_room
from cnn_raw.recipes import PRESETS, Recipe, resolve
from cnn_raw.recipes.recipe import SETTINGS, parse_setting
from cnn_raw.text import printable

SHARED = ("data", "limit", "skip_bad", "val_fraction", "split_seed", "seed")


def variation(text: str) -> tuple[str, dict[str, Any]]:
    """FIELD=A,B as the field, and its values by their text. Values that are lists go between semicolons."""
    field, _, values = text.partition("=")
    field = field.strip().lstrip("-").replace("-", "_")
    words = [word.strip() for word in values.split(";" if ";" in values else ",")]
    if field not in SETTINGS or len(set(words)) < 2:
        raise argparse.ArgumentTypeError(f"needs a recipe field and two values, as l2=0,1e-4, not {text!r}")
    if field in SHARED:
        raise argparse.ArgumentTypeError(
            f"all runs share their seeds and validation images, so {field} cannot vary"
        )
    try:
        return field, {word: parse_setting(field, word) for word in words}
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def contestants(flags: argparse.Namespace) -> dict[str, Recipe]:
    """Each --recipe at each combination of the --vary values, by what to call it."""
    references = list(dict.fromkeys(flags.recipe or ["raw"]))
    if len(references) < 2 and not flags.vary:
        raise UserError("there is nothing to compare. Give two different --recipe flags, or --vary FIELD=A,B")
    if len(dict(flags.vary)) < len(flags.vary):
        raise UserError("--vary names one field twice. Put all its values in one --vary")
    recipes = {
        reference: resolve(reference).replace(**options.recipe_changes(flags)) for reference in references
    }
    if len(recipes) == 1:  # the values are name enough
        recipes = {"": recipes[references[0]]}
    for field, values in flags.vary:
        recipes = {
            f"{name} {field}={word}".strip(): recipe.replace(
                **options.recipe_changes(argparse.Namespace(**{field: value}))
            )
            for name, recipe in recipes.items()
            for word, value in values.items()
        }
    return recipes


def compare(flags: argparse.Namespace) -> None:
    if flags.seeds < 2:
        raise UserError("one seed cannot show how much seeds differ. Give --seeds 2 or more")
    recipes = contestants(flags)
    make_room(plot := Path(flags.out, "comparison.png").expanduser())
    from cnn_raw.analysis.trials import compare_recipes

    machine = {name: getattr(flags, name) for name in ("device", "replicas", "kernels", "eager")}
    comparison = compare_recipes(recipes, flags.seeds, flags.out, quiet=flags.quiet, **machine)
    print(f"\n{comparison}")
    comparison.draw(plot)
    print("\nWrote", printable(plot))


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("compare", __doc__)
    add = parser.add_argument
    names = f"{', '.join(PRESETS)}, or your own. Repeat it; the first is the baseline"
    add("--recipe", action="append", metavar="NAME|FILE:NAME", help=names)
    add("--vary", action="append", default=[], type=variation, metavar="FIELD=A,B", help="values of a field")
    add("--seeds", type=cli.positive, default=5, metavar="N", help="runs of each (default: %(default)s)")
    add("--out", metavar="DIR", default="runs/compare", help="keeps the runs (default: %(default)s)")
    add("--quiet", action="store_true", help="print no line for each run")
    for flag in ("--resume", "--trust_code"):  # train's; compare always resumes, and runs only the code given
        add(flag, action="store_true", help=argparse.SUPPRESS)
    options.add_machine_flags(parser, training=True)
    options.add_recipe_flags(parser)
    return cli.run(parser, compare, argv)


if __name__ == "__main__":
    sys.exit(main())

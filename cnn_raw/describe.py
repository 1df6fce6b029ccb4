"""Shows a recipe's layers, and samples, class counts and a check of its data. Alone, it lists the recipes."""

import argparse
import sys
from collections.abc import Sequence

from cnn_raw import cli
from cnn_raw.analysis.tables import format_table
from cnn_raw.recipes import PRESETS, preset, resolve
from cnn_raw.recipes.recipe import SETTINGS
from cnn_raw.recipes.references import preset_home

FIELDS = ("model", "data", "image_size", "skip_bad", "limit", "val_fraction", "seed", "split_seed")


def list_recipes() -> str:
    rows: list[tuple[object, ...]] = [("recipe", "data", "epochs", "batch", "network")]
    for recipe in map(preset, PRESETS):
        about = sys.modules[preset_home(recipe.name)].__doc__ or ""
        rows.append((recipe.name, recipe.data, recipe.epochs, recipe.batch_size, about.partition("\n")[0]))
    return (
        format_table(rows, "<<>><") + "\n\nAdd --recipe NAME or --data PATH to see the layers and the data."
    )


def describe(flags: argparse.Namespace) -> None:
    changes = cli.recipe_changes(flags)
    if flags.recipe is None and not changes:
        print(list_recipes())
        return
    recipe = resolve(flags.recipe or "raw").replace(**changes)
    from cnn_raw.analysis.description import describe_recipe

    print(describe_recipe(recipe, flags.out))
    if flags.recipe is None:
        print("Recipes for --recipe:", ", ".join(PRESETS))


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("describe", __doc__)
    add = parser.add_argument
    add("--recipe", metavar="NAME|FILE:NAME", help=f"{', '.join(PRESETS)}, or your own (default: raw)")
    add("--out", metavar="DIR", default="runs/describe", help="where the figures go (default: %(default)s)")
    cli.add_recipe_flags(parser, skip=SETTINGS.keys() - FIELDS)
    return cli.run(parser, describe, argv)


if __name__ == "__main__":
    sys.exit(main())

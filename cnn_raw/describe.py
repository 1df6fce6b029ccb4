"""Shows a recipe's layers, and samples, class counts and a check of its data. Alone, it lists the recipes."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from os.path import commonprefix

from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.recipes import PRESETS, preset, resolve
from cnn_raw.recipes.recipe import SETTINGS
from cnn_raw.recipes.references import FIXED_PRESETS, preset_home
from cnn_raw.text import format_table

FIELDS = (  # those that change what it shows
    "model", "batch_size", "data", "image_size", "keep_proportions", "label_column", "layout", "skip_bad",
    "limit", "val_fraction", "seed", "split_seed",
)  # fmt: skip


def recipe_row(name: str) -> tuple[object, ...]:
    """A preset with settings of its own is not made, as it might download weights."""
    if name not in FIXED_PRESETS:
        return name, "", "", "", "by its own settings"
    recipe = preset(name)
    from cnn_raw import nn

    layers = nn.named_layers(recipe.model(10))
    filters = " ".join(str(layer.filters) for _, layer in layers if isinstance(layer, nn.Conv2D))
    return name, recipe.data, recipe.epochs, recipe.batch_size, filters


def list_recipes() -> str:
    rows = [("recipe", "data", "epochs", "batch", "filters of each convolution"), *map(recipe_row, PRESETS)]
    families: dict[str, list[str]] = {}  # recipes that share a file share its summary
    for name in PRESETS:
        about = importlib.import_module(preset_home(name)).__doc__ or ""
        families.setdefault(about.partition("\n")[0], []).append(name)
    summaries = [
        (names[0] if len(names) == 1 else commonprefix(names) + "*", about)
        for about, names in families.items()
    ]
    hint = "Add --recipe NAME or --data PATH to see the layers and the data."
    return "\n\n".join([format_table(rows, "<<>><"), format_table(summaries, "<<"), hint])


def describe(flags: argparse.Namespace) -> None:
    if flags.recipe is None and not flags.kernels and not options.recipe_changes(flags):
        print(list_recipes())
        return
    (recipe,) = options.with_flags(flags, resolve(flags.recipe or "raw"))
    if flags.kernels:
        from cnn_raw.analysis.kernel_table import tabulate_kernels

        print(tabulate_kernels(recipe))
        return
    from cnn_raw.analysis.description import describe_recipe

    print(describe_recipe(recipe, flags.out))
    if flags.recipe is None:
        print("Recipes for --recipe:", ", ".join(PRESETS))


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("describe", __doc__)
    add = parser.add_argument
    add("--recipe", metavar="NAME|FILE:NAME", help=f"{', '.join(PRESETS)}, or your own (default: raw)")
    add("--out", metavar="DIR", default="runs/describe", help="where the figures go (default: %(default)s)")
    add("--kernels", action="store_true", help="show what the fast kernels make of each layer, and its time")
    options.add_recipe_flags(parser, skip=SETTINGS.keys() - FIELDS)
    return cli.run(parser, describe, argv)


if __name__ == "__main__":
    sys.exit(main())

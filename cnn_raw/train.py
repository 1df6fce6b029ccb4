"""Train a recipe, test its best weights once, and write a run folder."""

import argparse
import sys
from collections.abc import Sequence

import cnn_raw
from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.errors import UserError
from cnn_raw.recipes import PRESETS
from cnn_raw.recipes.recipe import CODE, SETTINGS
from cnn_raw.recipes.saving import find_recipe
from cnn_raw.records.folder import RunFolder


def command(flags: argparse.Namespace) -> None:
    if flags.resume and not flags.out:
        raise UserError("--resume needs to know which run. Add --out FOLDER")
    recipe = find_recipe(flags.recipe, flags.out if flags.resume else None, flags.trust_code)
    if flags.resume and flags.recipe:  # the flags of the first command need not be typed again
        saved = RunFolder(flags.out).read_info()["recipe"]
        own = {name: value for name, value in saved["settings"].items() if name in recipe.settings}
        recipe = recipe.replace(
            **own | {name: saved[name] for name in saved if name in SETTINGS and name not in CODE}
        )
    (recipe,) = options.with_flags(flags, recipe)
    names = ("resume", "allow_changed_code", "device", "replicas", "kernels", "eager", "quiet")
    cnn_raw.fit(recipe, flags.out, **{name: getattr(flags, name) for name in names})


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("train", __doc__)
    add = parser.add_argument
    add("--recipe", metavar="NAME|FILE:NAME", help=f"{', '.join(PRESETS)}, or your own (default: raw)")
    add("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on with the run in --out; with more --epochs, extend it")
    add("--quiet", action="store_true", help="print only notes and errors")
    options.add_code_flags(parser)
    options.add_machine_flags(parser, training=True)
    options.add_recipe_flags(parser)
    parser.set_defaults(device=None, kernels=None, eager=None)  # a resumed run keeps its own
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())

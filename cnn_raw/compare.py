"""Trains recipes on the same seeds and validation images, and says whether they differ."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from cnn_raw import cli
from cnn_raw.cli import options
from cnn_raw.errors import UserError
from cnn_raw.recipes import PRESETS, Recipe, resolve
from cnn_raw.recipes.recipe import SETTINGS
from cnn_raw.text import printable


def variation(text: str) -> tuple[str, list[str]]:
    """NAME=A,B as the name, and its values as typed. Values that are lists go between semicolons."""
    name, _, values = text.partition("=")
    words = list(dict.fromkeys(word.strip() for word in values.split(";" if ";" in values else ",")))
    if len(words) < 2:
        raise argparse.ArgumentTypeError(f"needs a name and two values, as l2=0,1e-4, not {text!r}")
    return name.strip().lstrip("-").replace("-", "_"), words


def varied(recipes: dict[str, Recipe], setting: str, words: list[str]) -> dict[str, Recipe]:
    """Each recipe at each value. One that lacks an own setting of that name stays as it is."""
    own = dict.fromkeys(name for recipe in recipes.values() for name in recipe.settings)
    if setting not in SETTINGS and setting not in own:
        known = f", such as {', '.join(own)}" if own else ""
        raise UserError(f"--vary needs a recipe field or an own setting{known}, not {setting!r}")
    grid = {}
    for name, recipe in recipes.items():
        if setting not in SETTINGS and setting not in recipe.settings:
            grid[name] = recipe
            continue
        for word in words:
            change = {setting: recipe.parse(setting, word)}
            change |= options.recipe_changes(argparse.Namespace(**change))  # loads a file.py:NAME
            grid[f"{name} {setting}={word}".strip()] = recipe.replace(**change)
    return grid


def contestants(flags: argparse.Namespace) -> dict[str, Recipe]:
    """Each --recipe at each combination of the --vary values, by what to call it."""
    from cnn_raw.analysis.comparison import SHARED

    references = list(dict.fromkeys(flags.recipe or ["raw"]))
    if len(references) < 2 and not flags.vary:
        raise UserError("there is nothing to compare. Give two different --recipe flags, or --vary NAME=A,B")
    if len(dict(flags.vary)) < len(flags.vary):
        raise UserError("--vary names one field twice. Put all its values in one --vary")
    for setting in dict(flags.vary).keys() & SHARED:
        raise UserError(f"all runs share their seeds and validation images, so {setting} cannot vary")
    names = references if len(references) > 1 else [""]  # the values are name enough
    recipes = dict(zip(names, options.with_flags(flags, *map(resolve, references)), strict=True))
    for setting, words in flags.vary:
        recipes = varied(recipes, setting, words)
    return recipes


def plot(flags: argparse.Namespace) -> list[Path]:
    if flags.recipe or flags.vary or flags.test or options.recipe_changes(flags):
        raise UserError("--plot draws runs that are trained already, and takes no flag but --out")
    from cnn_raw.analysis.comparison import plot_runs

    files = [Path(flags.out or "runs/curves", name) for name in ("curves.png", "curves.pdf")]
    plot_runs(flags.plot, *files)
    return files


def train_and_judge(flags: argparse.Namespace) -> list[Path]:
    if flags.seeds < 2:
        raise UserError("one seed cannot show how much seeds differ. Give --seeds 2 or more")
    recipes, out = contestants(flags), Path(flags.out or "runs/compare").expanduser()
    from cnn_raw.analysis.comparison import make_room_for_comparison
    from cnn_raw.analysis.trials import compare_recipes

    make_room_for_comparison(out)  # before the hours of training
    given = {
        name: getattr(flags, name) for name in ("test", "quiet", "device", "replicas", "kernels", "eager")
    }
    comparison = compare_recipes(recipes, flags.seeds, out, **given)
    print(f"\n{comparison}\n")
    return comparison.save(out)


def compare(flags: argparse.Namespace) -> None:
    files = plot(flags) if flags.plot else train_and_judge(flags)
    print(printable(f"Wrote {', '.join(file.name for file in files)} in {files[0].parent}"))


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("compare", __doc__)
    add = parser.add_argument
    names = f"{', '.join(PRESETS)}, or your own. Repeat it; the first is the baseline"
    add("--plot", nargs="+", metavar="RUN", help="train nothing, and draw these runs' curves on one plot")
    add("--recipe", action="append", metavar="NAME|FILE:NAME", help=names)
    add(
        "--vary",
        action="append",
        default=[],
        type=variation,
        metavar="NAME=A,B",
        help="values of a field, or of an own setting",
    )
    add("--seeds", type=cli.positive, default=5, metavar="N", help="runs of each (default: %(default)s)")
    add("--test", action="store_true", help="also score the test set")
    add(
        "--out",
        metavar="DIR",
        help="for the runs and tables (default: runs/compare; for --plot, runs/curves)",
    )
    add("--quiet", action="store_true", help="print no line for each run")
    for flag in ("--resume", "--trust_code"):  # train's; compare always resumes, and runs only the code given
        add(flag, action="store_true", help=argparse.SUPPRESS)
    options.add_machine_flags(parser, training=True)
    options.add_recipe_flags(parser)
    return cli.run(parser, compare, argv)


if __name__ == "__main__":
    sys.exit(main())

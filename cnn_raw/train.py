"""Train a recipe, test its best weights once, and write a run folder."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from cnn_raw import cli
from cnn_raw.errors import UserError
from cnn_raw.recipes import PRESETS, Recipe, resolve
from cnn_raw.recipes.recipe import CODE
from cnn_raw.recipes.saving import saved_recipe
from cnn_raw.records.folder import RunFolder

if TYPE_CHECKING:
    from cnn_raw.data import Dataset
    from cnn_raw.engine.run import Run
    from cnn_raw.engine.session import Session
    from cnn_raw.engine.traces import Traces


def fit(
    recipe: Recipe | str | None = None,
    out: Path | str | None = None,
    *,
    resume: bool = False,
    device: str | None = None,
    replicas: int | None = None,
    kernels: str | None = None,
    eager: bool | None = None,
    trust_code: bool = False,
    quiet: bool = False,
    dataset: "Dataset | None" = None,
    test: bool = True,
    traces: "Traces | None" = None,
) -> "Run":
    """Trains `recipe` into the folder `out`, by default a new one under runs/.

    With `resume`, the run in `out` goes on; if there is none yet, `recipe` starts one. The recipe, device,
    replicas, kernels and eager default to the resumed run's, and otherwise to raw, auto, 1, auto and False.
    `dataset` stands in for `recipe.data`, before the split. `test=False` leaves the test split unseen.
    `traces` lets a series of seeds compile once.
    """
    from cnn_raw.engine.session import open_session

    if resume and not out:
        raise UserError("resume=True needs to know which run. Give its folder as out")
    if not isinstance(recipe, Recipe):
        recipe = find_recipe(recipe, out if resume else None, trust_code)
    options = {"device": device, "kernels": kernels, "replicas": replicas, "eager": eager}
    with open_session(
        recipe, out, resume=resume, options=options, dataset=dataset, traces=traces, quiet=quiet
    ) as session:
        session.train()
        with ThreadPoolExecutor(1) as thread:  # the figure is drawn while the test split is scored
            figure = thread.submit(draw, session)
            run = session.finish(test)
        figure.result()
    return run


def draw(session: "Session") -> None:
    if session.machine.is_chief:
        from cnn_raw.analysis.curves import draw_curves

        draw_curves(session.journal.progress.history, session.folder.path / "curves.png")


def find_recipe(reference: str | None, resumed: Path | str | None, trust_code: bool) -> Recipe:
    if reference or not resumed:
        return resolve(reference or "raw")
    folder = RunFolder(resumed)
    return saved_recipe(folder, folder.read_info(), trust_code)


def command(flags: argparse.Namespace) -> None:
    if flags.resume and not flags.out:
        raise UserError("--resume needs to know which run. Add --out FOLDER")
    changes = cli.recipe_changes(flags)
    recipe = find_recipe(flags.recipe, flags.out if flags.resume else None, flags.trust_code)
    if flags.resume and flags.recipe:  # the flags of the first command need not be typed again
        saved = RunFolder(flags.out).read_info()["recipe"]
        recipe = recipe.replace(**{name: saved[name] for name in saved if name not in CODE})
    options = {
        name: getattr(flags, name) for name in ("resume", "device", "replicas", "kernels", "eager", "quiet")
    }
    fit(recipe.replace(**changes), flags.out, **options)


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("train", __doc__)
    add = parser.add_argument
    add("--recipe", metavar="NAME|FILE:NAME", help=f"{', '.join(PRESETS)}, or your own (default: raw)")
    add("--out", metavar="DIR", help="the run folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="go on with the run in --out; with more --epochs, extend it")
    add("--quiet", action="store_true", help="print only notes and errors")
    cli.add_trust_flag(parser)
    cli.add_machine_flags(parser, training=True)
    cli.add_recipe_flags(parser)
    parser.set_defaults(device=None, kernels=None, eager=None)  # a resumed run keeps its own
    return cli.run(parser, command, argv)


if __name__ == "__main__":
    sys.exit(main())

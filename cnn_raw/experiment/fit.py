"""`fit`: one training, from the run folder's lock to its result."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cnn_raw import data
from cnn_raw.engine import checkpoint
from cnn_raw.engine.build import fit_to_data, named_variables
from cnn_raw.engine.devices import Machine, choose_machine
from cnn_raw.engine.loop import Trainer
from cnn_raw.engine.replicas import require_agreement, watching_workers
from cnn_raw.engine.traces import Traces
from cnn_raw.errors import UserError
from cnn_raw.experiment.console import Console
from cnn_raw.experiment.journal import Journal
from cnn_raw.experiment.resume import continued_recipe, last_checkpoint
from cnn_raw.experiment.run import Run
from cnn_raw.experiment.run_record import describe_run, saved_normalizer
from cnn_raw.experiment.splits import anchored, load_splits, original_splits
from cnn_raw.experiment.transfer import init_from
from cnn_raw.recipes import Recipe
from cnn_raw.recipes.saving import find_recipe
from cnn_raw.records.checkpoints import Checkpoint
from cnn_raw.records.folder import RunFolder, new_folder
from cnn_raw.records.progress import Progress
from cnn_raw.text import notify

DEFAULTS: dict[str, Any] = {"device": "auto", "kernels": "auto", "replicas": 1, "eager": False}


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
    dataset: data.Dataset | None = None,
    test: bool = True,
    traces: Traces | None = None,
) -> Run:
    """Trains `recipe` into the folder `out`, by default a new one under runs/.

    With `resume`, the run in `out` goes on; if there is none yet, `recipe` starts one. The recipe, device,
    replicas, kernels and eager default to the resumed run's, and otherwise to raw, auto, 1, auto and False.
    `dataset` stands in for `recipe.data`, before the split. `test=False` leaves the test split unseen.
    `traces` lets a series of seeds compile once.
    """
    if resume and not out:
        raise UserError("resume=True needs to know which run. Give its folder as out")
    if not isinstance(recipe, Recipe):
        recipe = find_recipe(recipe, out if resume else None, trust_code)
    if dataset and dataset.name:
        recipe = recipe.replace(data=dataset.name)
    resume = resume and RunFolder(out or "").holds_run()
    given = {"device": device, "kernels": kernels, "replicas": replicas, "eager": eager}
    options = DEFAULTS | (RunFolder(out or "").read_info()["options"] if resume else {})
    options |= {name: value for name, value in given.items() if value is not None}
    machine = choose_machine(**options, training=recipe.precision)

    with contextlib.ExitStack() as stack:
        stack.enter_context(watching_workers(machine.strategy))
        folder = RunFolder(out or new_folder() if machine.is_chief else out or "")
        if machine.is_chief:
            stack.enter_context(folder.locked(temporary=not out))
            if not resume:
                folder.require_unused()
        training = Training(folder, machine, options, traces or Traces(), quiet)
        try:
            (training.resume if resume else training.begin)(recipe, dataset)
            info, journal = training.info, training.journal
            facts = [info["fingerprint"], info["recipe"] | {"data": None}, journal.progress.step]
            require_agreement(machine.strategy, facts)
            with journal.signals:
                journal.trainer.train(journal)
        except Exception:
            training.discard_if_unstarted()
            raise
        return training.finish(test)


class Training:
    """What `fit` does before the loop, in `begin` or `resume`, and after it, in `finish`."""

    def __init__(
        self, folder: RunFolder, machine: Machine, options: dict[str, Any], traces: Traces, quiet: bool
    ) -> None:
        self.folder, self.machine, self.options, self.traces = folder, machine, options, traces
        self.console = Console(quiet or not machine.is_chief)
        self.started = time.perf_counter()
        self.result: dict[str, Any] | None = None
        self.new_files: list[str] | None = None  # that run.json names, if the run began here

    def assemble(
        self, recipe: Recipe, dataset: data.Dataset, normalize: data.Normalizer, start: Checkpoint | None
    ) -> Trainer:
        """The trainer and its journal, at the checkpoint `start` or else at the first weights."""
        trainer = self.traces.reuse(Trainer(recipe, dataset, normalize, self.machine))
        self.parameters = sum(v.shape.num_elements() for v in trainer.learner.model.variables)
        self.console.introduce(recipe, dataset, self.parameters, str(self.machine), str(self.folder.path))
        for note in dataset.notes:
            notify(note)
        if start:
            checkpoint.restore("latest", start.files, trainer.learner.state)
        elif recipe.init_from:
            init_from(recipe.init_from, trainer)
        start = start or Checkpoint(Progress(), checkpoint.save("latest", trainer.learner.state))
        self.journal = Journal(self.folder, trainer, start, self.console, self.started)
        return trainer

    def begin(self, recipe: Recipe, dataset: data.Dataset | None) -> None:
        dataset = load_splits(recipe, dataset)
        normalize = data.fit_normalizer(recipe.normalize, dataset.train)
        trainer = self.assemble(fit_to_data(recipe, dataset), dataset, normalize, None)
        self.info, files = describe_run(recipe, trainer, self.options)
        if self.machine.is_chief:
            self.folder.write_info(self.info, files)
            self.new_files = list(files)
        self.journal.save({})

    def resume(self, recipe: Recipe, dataset: data.Dataset | None) -> None:
        saved = self.folder.read_info()
        recipe = continued_recipe(recipe, saved)
        dataset, start = original_splits(recipe, saved, dataset), last_checkpoint(self.folder)
        trainer = self.assemble(recipe, dataset, saved_normalizer(self.folder, saved), start)
        progress = self.journal.progress
        if progress.step > trainer.feed.steps:
            raise UserError(
                f"the run is past epoch {recipe.epochs} already. Give more --epochs, or leave the flag out"
            )
        self.journal.publish()
        if start is None:
            self.journal.save({})
        self.result, faults = self.folder.read_result()
        for fault in faults:
            notify(f"{fault}; writing it again")
        outgrown = self.result and self.result["epochs"] != len(progress.history)
        if outgrown or not progress.is_finished(recipe.epochs, recipe.patience, recipe.min_delta):
            self.result = None
        if not self.result and saved["machine"] != str(self.machine):
            notify(f"the run began on {saved['machine']}, so rounding may differ from an unbroken run's")
        changes = {name: getattr(recipe, name) for name in ("epochs", "tensorboard", "layer_stats")}
        self.info = {**saved, "recipe": saved["recipe"] | changes | {"data": anchored(recipe.data)}}
        if self.machine.is_chief:
            self.folder.write_info(self.info)
        done = ": the run has finished, and --epochs extends it" if self.result else ""
        self.console.say(f"resume  at step {progress.step}{done}")

    def discard_if_unstarted(self) -> None:
        if self.new_files is not None and self.journal.progress.step == 0:
            self.folder.discard(self.new_files)

    def finish(self, test: bool) -> Run:
        """Scores the best weights on the test split, unless an earlier command has."""
        trainer, progress = self.journal.trainer, self.journal.progress
        checkpoint.restore("best", self.journal.files, trainer.validator.variables)
        split = trainer.dataset.test if test else None
        with ThreadPoolExecutor(1) as thread:  # the figure is drawn while the test split is scored
            figure = thread.submit(self.draw)
            if self.result is None or (split and self.result["test_accuracy"] is None):
                self.result = self.measure_result(split)
                if self.machine.is_chief:
                    self.folder.write_result(self.result)
            self.console.conclude(self.result, trainer.recipe)
        figure.result()
        recipe, classifier = (
            trainer.recipe.replace(data=self.info["recipe"]["data"]),
            trainer.validator.classifier,
        )
        return Run(self.folder.path, self.info, recipe, classifier, progress, self.result, trainer.dataset)

    def measure_result(self, split: data.Split | None) -> dict[str, Any]:
        trainer, progress = self.journal.trainer, self.journal.progress
        score = trainer.validator.classifier.score
        result = {"test_accuracy": score(split).accuracy if split else None}
        if split and trainer.recipe.tta:
            result["test_accuracy_tta"] = score(split, tta=True).accuracy
        return result | {
            "val_accuracy": progress.best["val_accuracy"],
            "best_epoch": progress.best["epoch"],
            "epochs": len(progress.history),
            "parameters": self.parameters,
            "weights_sha256": checkpoint.sha256(named_variables(trainer.learner.model).values()),
            "total_seconds": self.journal.tick(),
        }

    def draw(self) -> None:
        if self.machine.is_chief:
            from cnn_raw.figures.curves import draw_curves  # matplotlib is slow to import

            draw_curves(self.journal.progress.history, self.folder.path / "curves.png")

"""One training, from the run folder's lock to its result."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cnn_raw import data
from cnn_raw.engine import loop, snapshots
from cnn_raw.engine.console import Console, notify
from cnn_raw.engine.devices import Machine, choose_machine
from cnn_raw.engine.info import describe_run, saved_normalizer
from cnn_raw.engine.journal import Journal
from cnn_raw.engine.replicas import require_agreement, watching_workers
from cnn_raw.engine.resume import continued_recipe
from cnn_raw.engine.run import Run
from cnn_raw.engine.tailor import tailor
from cnn_raw.engine.traces import Traces
from cnn_raw.engine.trainer import Trainer
from cnn_raw.engine.transfer import init_from
from cnn_raw.errors import UserError
from cnn_raw.experiment.splits import anchored, load_splits, original_splits
from cnn_raw.recipes import Recipe
from cnn_raw.records.folder import RunFolder, new_folder

DEFAULTS: dict[str, Any] = {"device": "auto", "kernels": "auto", "replicas": 1, "eager": False}


class Session:
    """Call `begin` or `resume`, then `train`, then `finish`."""

    def __init__(
        self, folder: RunFolder, machine: Machine, options: dict[str, Any], traces: Traces, quiet: bool
    ) -> None:
        self.folder, self.machine, self.options, self.traces = folder, machine, options, traces
        self.console = Console(quiet or not machine.is_chief)
        self.started = time.perf_counter()
        self.result: dict[str, Any] | None = None
        self.new_files: list[str] | None = None  # that run.json names, if this session began the run

    def assemble(self, recipe: Recipe, dataset: data.Dataset, normalize: data.Normalizer) -> None:
        self.trainer = self.traces.reuse(Trainer(recipe, dataset, normalize, self.machine))
        self.journal = Journal(self.folder, self.trainer, self.console, self.started)
        self.parameters = sum(v.shape.num_elements() for v in self.trainer.trained.values())
        self.console.introduce(recipe, dataset, self.parameters, str(self.machine), str(self.folder.path))
        for note in dataset.notes:
            notify(note)

    def begin(self, recipe: Recipe, dataset: data.Dataset | None) -> None:
        dataset = load_splits(recipe, dataset)
        self.assemble(tailor(recipe, dataset), dataset, data.fit_normalizer(recipe.normalize, dataset.train))
        if recipe.init_from:
            init_from(recipe.init_from, self.trainer)
        self.info, files = describe_run(recipe, self.trainer, self.options)
        if self.machine.is_chief:
            self.folder.write_info(self.info, files)
            self.new_files = list(files)
        self.journal.save()

    def resume(self, recipe: Recipe, dataset: data.Dataset | None) -> None:
        saved = self.folder.read_info()
        recipe = continued_recipe(recipe, saved)
        dataset = original_splits(recipe, saved, dataset)
        self.assemble(recipe, dataset, saved_normalizer(self.folder, saved))
        if not self.journal.restore():
            if recipe.init_from:
                init_from(recipe.init_from, self.trainer)
            self.journal.save()
        progress = self.journal.progress
        if progress.step > self.trainer.feed.steps:
            raise UserError(
                f"the run is past epoch {recipe.epochs} already. Give more --epochs, or leave the flag out"
            )
        self.result, faults = self.folder.read_result()
        for fault in faults:
            notify(f"{fault}; writing it again")
        outgrown = self.result and self.result["epochs"] != len(progress.history)
        if outgrown or not loop.is_finished(recipe, progress):
            self.result = None
        if not self.result and saved["machine"] != str(self.machine):
            notify(f"the run began on {saved['machine']}, so rounding may differ from an unbroken run's")
        changes = {name: getattr(recipe, name) for name in ("epochs", "tensorboard", "layer_stats")}
        self.info = {**saved, "recipe": saved["recipe"] | changes | {"data": anchored(recipe.data)}}
        if self.machine.is_chief:
            self.folder.write_info(self.info)
        done = ": the run has finished, and --epochs extends it" if self.result else ""
        self.console.say(f"resume  at step {progress.step}{done}")

    def train(self) -> None:
        facts = [self.info["fingerprint"], self.info["recipe"] | {"data": None}, self.journal.progress.step]
        require_agreement(self.machine.strategy, facts)
        loop.train(self.trainer, self.journal)

    def finish(self, test: bool) -> Run:
        """Scores the best weights on the test split, unless an earlier command has."""
        trainer, progress = self.trainer, self.journal.progress
        snapshots.restore("best", self.journal.files, trainer.kept)
        split = trainer.dataset.test if test else None
        if self.result is None or (split and self.result["test_accuracy"] is None):
            self.result = {"test_accuracy": trainer.classifier.score(split)[1] if split else None}
            if split and trainer.recipe.tta:
                self.result["test_accuracy_tta"] = trainer.classifier.score(split, tta=True)[1]
            self.result |= {
                "val_accuracy": progress.best["val_accuracy"],
                "best_epoch": progress.best["epoch"],
                "epochs": len(progress.history),
                "parameters": self.parameters,
                "weights_sha256": snapshots.sha256(trainer.trained.values()),
                "total_seconds": self.journal.tick(),
            }
            if self.machine.is_chief:
                self.folder.write_result(self.result)
        self.console.conclude(self.result, trainer.recipe)
        recipe = trainer.recipe.replace(data=self.info["recipe"]["data"])
        return Run(
            self.folder.path, self.info, recipe, trainer.classifier, progress, self.result, trainer.dataset
        )


@contextlib.contextmanager
def open_session(
    recipe: Recipe,
    out: Path | str | None,
    *,
    resume: bool,
    options: Mapping[str, Any],
    dataset: data.Dataset | None,
    traces: Traces | None,
    quiet: bool,
) -> Iterator[Session]:
    """An option that is None takes the resumed run's value, or else its default."""
    if dataset and dataset.name:
        recipe = recipe.replace(data=dataset.name)
    resume = resume and RunFolder(out or "").holds_run()
    saved = RunFolder(out or "").read_info()["options"] if resume else {}
    options = DEFAULTS | saved | {name: value for name, value in options.items() if value is not None}
    machine = choose_machine(**options, training=recipe.precision)
    with contextlib.ExitStack() as stack:
        stack.enter_context(watching_workers(machine.strategy))
        folder = RunFolder(out or new_folder() if machine.is_chief else out or "")
        if machine.is_chief:
            stack.enter_context(folder.locked(temporary=not out))
            if not resume:
                folder.require_unused()
        session = Session(folder, machine, options, traces or Traces(), quiet)
        try:
            (session.resume if resume else session.begin)(recipe, dataset)
            yield session
        except Exception:
            if session.new_files is not None and session.journal.progress.step == 0:
                folder.discard(session.new_files)
            raise

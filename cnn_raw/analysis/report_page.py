"""A run's figures, and one page that holds them all."""

from pathlib import Path

import numpy as np

from cnn_raw.analysis.evaluation import Evaluation, evaluate_run
from cnn_raw.analysis.layer_table import tabulate_layers
from cnn_raw.analysis.scores import Scores, share
from cnn_raw.engine.build import named_variables
from cnn_raw.experiment.run import Run
from cnn_raw.figures import classes, layers, make_room
from cnn_raw.figures.curves import draw_curves, keys_by_metric
from cnn_raw.figures.gallery import Tile, draw_tiles, picture_of
from cnn_raw.figures.pages import render, without_folders
from cnn_raw.recipes.recipe import SETTINGS
from cnn_raw.records.sealed import write_atomically

GRID, BARS, TOP = 24, 6, 5  # images in a grid; images that get bars; bars an image
GALLERIES = {  # title, columns, inches a tile
    "predictions": ("Predictions; the wrong ones are red", 8, 1.0),
    "mistakes": ("The most confident mistakes", 8, 1.0),
    "filters": ("First-layer filters", 1, 4.0),
    "feature_maps": ("Feature maps", 4, 2.2),
}
CHARTS = ("loss", "accuracy", "own_metrics", "confusion", "confusion_normalized", "class_scores", "top_k")
FIGURES = (*CHARTS, *GALLERIES, *layers.STATISTICS)


def prediction_tiles(evaluation: Evaluation, rows: np.ndarray) -> list[Tile]:
    scores, tiles = evaluation.scores, []
    for row, image in zip(rows, evaluation.split.take(rows), strict=True):
        truth, guess = scores.class_names[scores.labels[row]], scores.class_names[scores.predicted[row]]
        caption = (guess, f"{evaluation.confidence[row]:.1%}") + (
            (f"true: {truth}",) if guess != truth else ()
        )
        tiles.append(Tile(picture_of(image), caption, guess != truth))
    return tiles


def rankings(run: Run, evaluation: Evaluation, rows: np.ndarray) -> list[classes.Ranking]:
    part, names = evaluation.split.subset(rows), run.class_names
    return [
        classes.Ranking(picture_of(image), names[label], {names[c]: p[c] for c in np.argsort(-p)[:TOP]})
        for image, label, p in zip(part.images, part.labels, run.predict(part), strict=True)
    ]


def filter_tiles(run: Run) -> list[Tile]:
    """The first filters that read the image's channels, if any do."""
    for name, variable in named_variables(run.model).items():
        if len(variable.shape) == 4 and variable.shape[2] == run.input_shape[2] and 0 not in variable.shape:
            return [layers.filter_tile(name, variable.numpy())]
    return []


def feature_tiles(run: Run, image: np.ndarray, label: str) -> list[Tile]:
    maps = {name: y[0] for name, y in run.activations(image[None]).items() if y.ndim == 4}
    return layers.feature_tiles(image, label, maps)


def draw_scores(scores: Scores, files: dict[str, Path]) -> None:
    """The two confusion matrices, and the scores of each class."""
    shown = scores.weakest(classes.MOST_CLASSES)
    names, counts = [scores.class_names[c] for c in shown], scores.confusion(shown)
    part = f": the {len(shown)} weakest classes" if len(shown) < len(scores.class_names) else ""
    classes.draw_confusion(names, counts, files["confusion"], "Confusion, images" + part)
    shares, title = (
        np.nan_to_num(share(counts, scores.support[shown, None])),
        "Confusion, % of each true class",
    )
    classes.draw_confusion(names, 100 * shares, files["confusion_normalized"], title + part, percent=True)
    series = {"precision": scores.precision[shown], "recall": scores.recall[shown], "F1": scores.f1[shown]}
    classes.draw_class_bars(names, series, files["class_scores"], "Scores" + part, shares=True)


def shareable_settings(run: Run) -> dict[str, str]:
    """The recipe's name, own settings and fields as text that tells nothing of the user's folders."""
    saved = run.info["recipe"]
    values = {"name": saved["name"], **saved["settings"], **{k: saved[k] for k in SETTINGS if k in saved}}
    return {name: without_folders(value) for name, value in values.items()}


def write_report(
    run: Run, out: Path | str | None = None, *, data: Path | str | None = None, split: str | None = None
) -> Path:
    """Writes figures/*.png and report.html into `out`, and returns the page.

    The default is the run's folder; for another epoch than the selected one, report_epoch_N inside it.
    """
    evaluation, selected = evaluate_run(run, data, split=split), run.epoch == run.progress.best_epoch
    folder = out or (run.path if selected else run.path / f"report_epoch_{run.epoch}")
    page = Path(folder, "report.html").expanduser()
    scores, files = evaluation.scores, {name: page.parent / "figures" / f"{name}.png" for name in FIGURES}
    make_room(page, *files.values())
    for file in files.values():
        file.unlink(missing_ok=True)  # an earlier report's mistakes may be gone
    sample = np.random.default_rng(0).choice(len(scores.labels), min(GRID, len(scores.labels)), replace=False)
    wrong = np.flatnonzero(scores.labels != scores.predicted)
    worst = wrong[np.argsort(-evaluation.confidence[wrong], kind="stable")[:GRID]]
    ranked = rankings(run, evaluation, sample[:BARS])
    galleries = {
        "predictions": prediction_tiles(evaluation, sample),
        "mistakes": prediction_tiles(evaluation, worst),
        "filters": filter_tiles(run),
        "feature_maps": feature_tiles(run, evaluation.split.take(sample[:1])[0], ranked[0].truth),
    }
    for name, tiles in galleries.items():
        if tiles:
            draw_tiles(tiles, files[name], *GALLERIES[name])
    classes.draw_top_classes(ranked, files["top_k"])
    draw_scores(scores, files)
    own = list(keys_by_metric(run.history))[2:]
    for name, metrics in {"loss": ["loss"], "accuracy": ["accuracy"], "own_metrics": own}.items():
        if metrics:
            draw_curves(run.history, files[name], run.losses, metrics=metrics)
    for name in layers.STATISTICS if run.layer_history else ():
        layers.draw_statistic(run.layer_history, name, files[name])
    html = render(
        "report.html",
        run=run,
        evaluation=evaluation,
        subject=evaluation.subject.replace(evaluation.data, without_folders(evaluation.data), 1),
        settings=shareable_settings(run),
        own_metrics=own,
        layers=tabulate_layers(run.model, run.input_shape),
        galleries=galleries,
        rankings=ranked,
        statistics=layers.STATISTICS,
        last_statistics=layers.last_statistics(run.layer_history),
        figures=files,
    )
    write_atomically(page, html)
    return page

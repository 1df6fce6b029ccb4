"""A run's figures, and one page that holds them all."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cnn_raw.analysis import charts, inside
from cnn_raw.analysis.curves import draw_curves
from cnn_raw.analysis.evaluation import Evaluation, evaluate_run
from cnn_raw.analysis.gallery import Tile, draw_tiles, picture_of
from cnn_raw.analysis.layer_table import tabulate_layers
from cnn_raw.analysis.pages import render
from cnn_raw.engine.run import Run
from cnn_raw.records.atomic import write_atomically

GRID, BARS, TOP = 24, 6, 5  # images in a grid; images that get bars; bars an image


def data_uri(source: Path | Image.Image) -> str:
    """A PNG as text, so that the page needs no other file."""
    if isinstance(source, Path):
        png = source.read_bytes()
    else:
        source.save(buffer := io.BytesIO(), "png")
        png = buffer.getvalue()
    return "data:image/png;base64," + base64.b64encode(png).decode()


def prediction_tiles(evaluation: Evaluation, rows: np.ndarray) -> list[Tile]:
    scores, tiles = evaluation.scores, []
    for row, image in zip(rows, evaluation.split.take(rows), strict=True):
        truth, guess = scores.class_names[scores.labels[row]], scores.class_names[scores.predicted[row]]
        caption = (guess, f"{evaluation.confidence[row]:.1%}") + (
            (f"true: {truth}",) if guess != truth else ()
        )
        tiles.append(Tile(picture_of(image), caption, guess != truth))
    return tiles


def rankings(run: Run, evaluation: Evaluation, rows: np.ndarray) -> list[charts.Ranking]:
    part, names = evaluation.split.subset(rows), run.class_names
    return [
        charts.Ranking(picture_of(image), names[label], {names[c]: p[c] for c in np.argsort(-p)[:TOP]})
        for image, label, p in zip(part.images, part.labels, run.predict(part), strict=True)
    ]


def draw_scores(evaluation: Evaluation, folder: Path) -> list[Path]:
    """The two confusion matrices, and the scores of each class."""
    scores, files = (
        evaluation.scores,
        [folder / f"{n}.png" for n in ("confusion", "confusion_normalized", "class_scores")],
    )
    charts.draw_confusion(scores, files[0], normalized=False)
    charts.draw_confusion(scores, files[1], normalized=True)
    classes = scores.weakest(charts.MOST_CLASSES)
    series = {
        "precision": scores.precision[classes],
        "recall": scores.recall[classes],
        "F1": scores.f1[classes],
    }
    title = (
        "Scores"
        if len(classes) == len(scores.class_names)
        else f"Scores of the {len(classes)} weakest classes"
    )
    charts.draw_class_bars([scores.class_names[c] for c in classes], series, files[2], title, shares=True)
    return files


def write_report(
    run: Run, out: Path | str | None = None, *, data: Path | str | None = None, split: str | None = None
) -> Path:
    """Writes figures/*.png and report.html into `out`, by default the run's folder. Returns the page."""
    evaluation = evaluate_run(run, data, split=split)
    scores, folder = evaluation.scores, Path(out or run.path) / "figures"
    folder.mkdir(parents=True, exist_ok=True)
    sample = np.random.default_rng(0).choice(len(scores.labels), min(GRID, len(scores.labels)), replace=False)
    wrong = np.flatnonzero(scores.labels != scores.predicted)
    worst = wrong[np.argsort(-evaluation.confidence[wrong], kind="stable")[:GRID]]
    ranked = rankings(run, evaluation, sample[:BARS])
    maps = inside.feature_tiles(run, evaluation.split.take(sample[:1])[0], ranked[0].truth)
    galleries: dict[str, tuple[Sequence[Tile], str, int, float]] = {  # tiles, title, columns, inches a tile
        "predictions": (prediction_tiles(evaluation, sample), "Predictions; the wrong ones are red", 8, 1),
        "mistakes": (prediction_tiles(evaluation, worst), "The most confident mistakes", 8, 1),
        "filters": (inside.filter_tiles(run), "First-layer filters", 1, 4),
        "feature_maps": (maps, "Feature maps", 4, 2.2),
    }
    for name, (tiles, title, columns, width) in galleries.items():
        (folder / f"{name}.png").unlink(missing_ok=True)  # an earlier report's mistakes may be gone
        if tiles:
            draw_tiles(tiles, folder / f"{name}.png", title, columns, width)
    charts.draw_top_classes(ranked, folder / "top_k.png")
    files = [*draw_scores(evaluation, folder), folder / "curves.png"]
    draw_curves(run.history, files[-1])
    if run.layer_history:
        files.append(folder / "layer_statistics.png")
        inside.draw_layer_statistics(run.layer_history, files[-1])
    page = render(
        "report.html",
        run=run,
        evaluation=evaluation,
        layers=tabulate_layers(run.model, run.input_shape),
        galleries={name: tiles for name, (tiles, *_) in galleries.items()},
        rankings=ranked,
        figures={file.stem: file for file in files},
        uri=data_uri,
        width=png_width,
    )
    write_atomically(folder.parent / "report.html", page)
    return folder.parent / "report.html"


def png_width(path: Path) -> int:
    with Image.open(path) as image:
        return image.width

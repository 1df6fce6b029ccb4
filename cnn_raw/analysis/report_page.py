"""A run's figures, and one page that holds them all."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from cnn_raw.analysis import charts, inside
from cnn_raw.analysis.curves import draw_curves
from cnn_raw.analysis.evaluation import Evaluation, evaluate_run
from cnn_raw.analysis.gallery import Tile, draw_tiles, picture_of
from cnn_raw.analysis.layer_table import tabulate_layers
from cnn_raw.analysis.metrics import Scores
from cnn_raw.analysis.outputs import make_room
from cnn_raw.analysis.pages import render
from cnn_raw.experiment.run import Run
from cnn_raw.records.sealed import write_atomically

GRID, BARS, TOP = 24, 6, 5  # images in a grid; images that get bars; bars an image
GALLERIES = {  # title, columns, inches a tile
    "predictions": ("Predictions; the wrong ones are red", 8, 1.0),
    "mistakes": ("The most confident mistakes", 8, 1.0),
    "filters": ("First-layer filters", 1, 4.0),
    "feature_maps": ("Feature maps", 4, 2.2),
}
CHARTS = ("loss", "accuracy", "confusion", "confusion_normalized", "class_scores", "top_k")
FIGURES = (*CHARTS, *GALLERIES, *inside.STATISTICS)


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


def draw_scores(scores: Scores, files: dict[str, Path]) -> None:
    """The two confusion matrices, and the scores of each class."""
    charts.draw_confusion(scores, files["confusion"], normalized=False)
    charts.draw_confusion(scores, files["confusion_normalized"], normalized=True)
    classes = scores.weakest(charts.MOST_CLASSES)
    series = {"precision": scores.precision, "recall": scores.recall, "F1": scores.f1}
    part = f" of the {len(classes)} weakest classes" if len(classes) < len(scores.class_names) else ""
    shown = {name: values[classes] for name, values in series.items()}
    names = [scores.class_names[c] for c in classes]
    charts.draw_class_bars(names, shown, files["class_scores"], "Scores" + part, shares=True)


def write_report(
    run: Run, out: Path | str | None = None, *, data: Path | str | None = None, split: str | None = None
) -> Path:
    """Writes figures/*.png and report.html into `out`, by default the run's folder. Returns the page."""
    evaluation, page = evaluate_run(run, data, split=split), Path(out or run.path, "report.html").expanduser()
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
        "filters": inside.filter_tiles(run),
        "feature_maps": inside.feature_tiles(run, evaluation.split.take(sample[:1])[0], ranked[0].truth),
    }
    for name, tiles in galleries.items():
        if tiles:
            draw_tiles(tiles, files[name], *GALLERIES[name])
    charts.draw_top_classes(ranked, files["top_k"])
    draw_scores(scores, files)
    for metric in ("loss", "accuracy"):
        draw_curves(run.history, files[metric], [metric])
    for name in inside.STATISTICS if run.layer_history else ():
        inside.draw_statistic(run.layer_history, name, files[name])
    html = render(
        "report.html",
        run=run,
        evaluation=evaluation,
        layers=tabulate_layers(run.model, run.input_shape),
        galleries=galleries,
        rankings=ranked,
        statistics=inside.STATISTICS,
        last_statistics=inside.last_statistics(run.layer_history),
        figures=files,
        uri=data_uri,
        width=png_width,
    )
    write_atomically(page, html)
    return page


def png_width(path: Path) -> int:
    with Image.open(path) as image:
        return image.width

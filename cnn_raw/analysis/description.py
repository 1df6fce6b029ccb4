"""A first look at a network and its data."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnn_raw.analysis.data_check import DataCheck, check_data
from cnn_raw.analysis.layer_table import LayerTable, tabulate_layers
from cnn_raw.data import Dataset, fit_normalizer
from cnn_raw.engine.build import build_model
from cnn_raw.experiment.splits import load_splits
from cnn_raw.figures import make_room
from cnn_raw.figures.classes import MOST_CLASSES, draw_class_bars
from cnn_raw.figures.gallery import Tile, draw_tiles, mosaic, picture_of
from cnn_raw.figures.pages import render, without_folders
from cnn_raw.recipes import Recipe
from cnn_raw.records.sealed import write_atomically
from cnn_raw.text import format_table, printable


@dataclass(frozen=True)
class Description:
    """`print` shows all of it."""

    recipe: Recipe
    dataset: Dataset
    layers: LayerTable
    check: DataCheck
    files: list[Path]

    def __str__(self) -> str:
        names, counts = self.dataset.class_names, self.check.counts
        table = np.stack(list(counts.values()), 1)
        rows = [
            (name, *(f"{n:,}" for n in row))
            for name, row in zip((*names, "total"), [*table, table.sum(0)], strict=True)
        ]
        return "\n\n".join(
            [
                printable(f"Recipe {self.recipe.name} on {self.dataset.name}, {len(names):,} classes"),
                format_table(self.layers.cells(), "<<"),
                f"{self.layers.trainable:,} parameters are trained. FLOPs are for one image's forward pass.",
                format_table([("class", *counts), *rows]),
                *([printable(f"Layout: {self.dataset.layout}")] if self.dataset.layout else []),
                *map(printable, self.dataset.notes),
                format_table(self.check.findings(), "<<<"),
                *(["Wrote " + ", ".join(map(printable, self.files))] if self.files else []),
            ]
        )


def describe_recipe(recipe: Recipe, out: Path | str | None = None) -> Description:
    """Describes the network on the splits that `fit` would use. With `out`, draws the figures there."""
    dataset = load_splits(recipe)
    sample = dataset.train.spread(16)  # only shapes are read, so no more is needed to build the model
    model = build_model(recipe, fit_normalizer("minmax", sample)(sample.images), len(dataset.class_names))
    layers, check = tabulate_layers(model, dataset.shape), check_data(dataset)
    if out is None:
        return Description(recipe, dataset, layers, check, [])
    files = diagram, samples, counts = [
        Path(out, n).expanduser() for n in ("diagram.svg", "samples.png", "class_counts.png")
    ]
    make_room(*files)
    write_atomically(diagram, render("diagram.svg", rows=layers.rows, title=without_folders(recipe.name)))
    # Of too many classes, those at even steps from the rarest to the commonest stand for all.
    ranks = np.linspace(0, len(dataset.class_names) - 1, min(MOST_CLASSES, len(dataset.class_names)))
    classes = np.sort(np.argsort(check.counts["train"], kind="stable")[ranks.round().astype(int)])
    part = f", {len(classes)} of the classes" if len(dataset.class_names) > len(classes) else ""
    draw_samples(dataset, classes, samples, "Training images" + part)
    shown = {split: images[classes] for split, images in check.counts.items()}
    draw_class_bars([dataset.class_names[c] for c in classes], shown, counts, "Images" + part)
    return Description(recipe, dataset, layers, check, files)


def draw_samples(dataset: Dataset, classes: np.ndarray, path: Path, title: str) -> None:
    """A strip of images for each class."""
    each, columns = (8, 1) if len(classes) <= 4 else (6, 2) if len(classes) <= 30 else (4, 5)
    tiles = []
    for label in classes:
        members = dataset.train.subset(np.flatnonzero(dataset.train.labels == label)).spread(each)
        if len(members):
            strip = mosaic([picture_of(image) for image in members.images], each)
            tiles.append(Tile(strip, (dataset.class_names[label],)))
    draw_tiles(tiles, path, title, columns, width={8: 6, 6: 3.4, 4: 1.8}[each])

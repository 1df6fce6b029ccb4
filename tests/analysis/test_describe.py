"""`describe`: the layer table, the data check and the figures."""

from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from cnn_raw import Recipe, describe, nn
from cnn_raw.analysis.data_check import check_data
from cnn_raw.analysis.kernel_table import tabulate_kernels
from cnn_raw.analysis.layer_table import tabulate_layers
from cnn_raw.data import Dataset, Split
from cnn_raw.recipes import PRESETS, fast


class Mix(nn.Layer):
    def build(self, x, rng):
        self.w = tf.Variable(tf.ones((x.shape[-1], 5)))

    def __call__(self, x, *, training, seed=None):
        return tf.einsum("...c,cd->...d", x, self.w)


def test_the_layer_table_counts_blocks_and_a_users_layer_once():
    block = nn.Residual(nn.Conv2D(4, bias=False), nn.BatchNorm())
    model = nn.Sequential(nn.Conv2D(4, stride=2), block, Mix(), nn.Flatten(), nn.Dense(2))
    model.build(tf.zeros((1, 6, 8, 3)), np.random.default_rng(0))
    table = tabulate_layers(model, (6, 8, 3))
    assert table.rows == [
        ("input", "6 x 8 x 3", 0, 0),
        ("1 Conv2D", "3 x 4 x 4", 27 * 4 + 4, 2 * 12 * 27 * 4),
        ("2.1 Conv2D", "3 x 4 x 4", 36 * 4, 2 * 12 * 36 * 4),
        ("2.2 BatchNorm", "3 x 4 x 4", 16, 0),
        ("2 Residual", "3 x 4 x 4", 0, 0),
        ("3 Mix", "3 x 4 x 5", 20, 2 * 12 * 20),
        ("4 Flatten", "60", 0, 0),
        ("5 Dense", "2", 122, 2 * 120),
    ]
    assert (table.parameters, table.trainable) == (414, 406)


def clean():
    pixels = np.random.default_rng(0).integers(256, size=(24, 4, 4, 3), dtype=np.uint8)
    return pixels, np.arange(24) % 2


def warnings_of(pixels, labels):
    everything = Split(pixels, labels)
    dataset = Dataset("d", everything.subset(slice(16)), None, everything.subset(slice(16, None)), ("a", "b"))
    return {topic: text for level, topic, text in check_data(dataset).findings() if level == "warning"}


@pytest.mark.parametrize(
    ("source", "copy", "expected"),
    [
        (0, 0, {}),
        (0, 16, {"leaks": "1 test image is also in train"}),
        (0, 2, {"duplicates": "1 repeat within train"}),
        (0, 1, {"duplicates": "1 repeat within train", "labels": "1 image with more than one label"}),
    ],
)
def test_the_data_check_finds_a_copied_image(source, copy, expected):
    pixels, labels = clean()
    pixels[copy] = pixels[source]
    assert warnings_of(pixels, labels) == expected


def test_the_data_check_finds_blank_images_and_rare_classes():
    pixels, labels = clean()
    pixels[3], labels[4:] = (10, 200, 30), 0
    found = warnings_of(pixels, labels)
    assert found["missing values"] == "1 blank image in train; test has no image of 1 class, such as b"
    assert found["balance"].startswith("2 to 14 training images a class; b is rarest")


def test_alone_it_lists_the_recipes(capsys):
    assert describe.main([]) == 0
    table, summaries, _ = capsys.readouterr().out.split("\n\n")
    rows = {name: tuple(rest) for name, *rest in map(str.split, table.splitlines()[1:])}
    assert tuple(rows) == PRESETS and len(set(rows.values())) == len(PRESETS)
    assert rows["raw"] == ("cifar10", "30", "128", "32", "64", "128")
    assert summaries.count(fast.__doc__.splitlines()[0]) == 1


def test_the_command_shows_the_layers_and_the_splits_of_training(odd_run, tmp_path, capsys):
    assert describe.main(["--recipe", "raw", "--data", odd_run.recipe.data, "--out", str(tmp_path)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all([name, "8", "2"] in rows for name in odd_run.class_names)
    assert ["1", "Conv2D", "16", "x", "16", "x", "32", "864", f"{2 * 256 * 864:,}"] in rows
    assert "9 ReLU" in list(ElementTree.parse(tmp_path / "diagram.svg").getroot().itertext())
    for name in ("samples.png", "class_counts.png"):
        with Image.open(tmp_path / name) as figure:
            assert np.asarray(figure).std() > 10


class RunningSum(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.cumsum(x, 1)


def test_the_kernel_table_names_each_layer_and_what_fell_back():
    def net(classes):
        return nn.Sequential(nn.Conv2D(16), nn.Residual(RunningSum()), nn.GlobalAvgPool(), nn.Dense(classes))

    table = tabulate_kernels(Recipe(net, "sgd", data="digits", limit=32))
    rows = {row.layer: row for row in table.rows}
    assert rows["1 Conv2D"].milliseconds > 0 and "plain" not in rows["1 Conv2D"].kernels
    assert {layer for layer, what in table.plain if "Cumsum" in what} == {"2.1 RunningSum"}
    assert "Cumsum" in str(table)

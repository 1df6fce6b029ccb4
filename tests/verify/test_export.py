"""Exports, each loaded in its own runtime the way docs/export.md shows."""

import importlib.util
import json
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from cnn_raw import Recipe, export, nn, predict, preset
from cnn_raw.data import fit_normalizer
from cnn_raw.data.normalizers import NORMALIZERS
from cnn_raw.engine.build import build_model
from cnn_raw.errors import UserError
from cnn_raw.experiment import export as exporting
from cnn_raw.experiment.export import export_run
from cnn_raw.recipes.references import FIXED_PRESETS

NAMES = ("<script>", "=1+1", "猫")


def open_saved_model(path):
    model = tf.saved_model.load(str(path))
    names = [name.decode() for name in model.signatures["show_classes"]()["class_names"].numpy()]
    return names, lambda images: model.signatures["serving_default"](images=images)["probabilities"]


def open_tflite(path):
    from ai_edge_litert.interpreter import Interpreter

    model = Interpreter(str(path))
    assert model.get_input_details()[0]["dtype"] == np.uint8  # for a runtime that names no signature
    names = [name.decode() for name in model.get_signature_runner("show_classes")()["class_names"]]
    return names, lambda images: model.get_signature_runner("serving_default")(images=images)["probabilities"]


def open_onnx(path):
    import onnxruntime

    model = onnxruntime.InferenceSession(path)
    names = json.loads(model.get_modelmeta().custom_metadata_map["class_names"])
    return names, lambda images: model.run(["probabilities"], {"images": images})[0]


OPEN = {"saved_model": open_saved_model, "tflite": open_tflite, "onnx": open_onnx}


@pytest.fixture(params=export.FORMATS)
def kind(request):
    for package in exporting.WRITERS[request.param][1]:
        pytest.importorskip(package)
    return request.param


def untrained(recipe, shape=(24, 25, 3)):
    """What export reads of a run, with variables moved off their starting zeros and ones."""
    rng = np.random.default_rng(0)
    images = rng.integers(20, 230, (7, *shape), dtype=np.uint8)
    normalizer = fit_normalizer(recipe.normalize, images)
    model = build_model(recipe, normalizer(images), len(NAMES))
    for v in model.variables:
        if v.shape.rank == 1:
            v.assign_add(rng.uniform(-0.2, 0.2, v.shape))
    return SimpleNamespace(model=model, normalizer=normalizer, input_shape=shape, class_names=NAMES), images


def assert_exports(recipe, kind, path, **shape):
    run, images = untrained(recipe, **shape)
    export_run(run, kind, path)
    names, probabilities = OPEN[kind](path)
    expected = tf.nn.softmax(run.model(run.normalizer(images), training=False)).numpy()
    assert names == list(NAMES)
    for count in (1, 7):
        np.testing.assert_allclose(probabilities(images[:count]), expected[:count], atol=1e-4)
        # An untrained network's answers are nearly even, so compare on the scale of the logits too.
        np.testing.assert_allclose(probabilities(images[:count]), expected[:count], rtol=1e-4, atol=1e-6)


def with_layers(*layers, **fields):
    return Recipe(lambda classes: nn.Sequential(*layers, nn.Flatten(), nn.Dense(classes)), **fields)


@pytest.mark.parametrize("name", FIXED_PRESETS)
def test_every_preset_exports(name, kind, tmp_path):
    assert_exports(preset(name), kind, tmp_path / "model")


@pytest.mark.parametrize("normalize", NORMALIZERS)
def test_every_normalizer_exports(normalize, kind, tmp_path):
    assert_exports(with_layers(normalize=normalize), kind, tmp_path / "model", shape=(5, 4, 3))


def test_the_layers_that_no_preset_uses_export(kind, tmp_path):
    block = nn.Residual(nn.Conv2D(4), nn.GELU(), nn.Scale(0.5))
    layers = nn.Conv2D(4, 5, stride=2), block, nn.AvgPool(3, stride=2, padding="SAME"), nn.SiLU()
    assert_exports(with_layers(*layers), kind, tmp_path / "model")


def test_a_png_gets_the_same_answer_from_predict_and_from_the_export(digits_run, kind, tmp_path):
    images = digits_run.dataset().test.take(range(50))
    Image.fromarray(images[0, ..., 0]).save(png := tmp_path / "digit.png")
    table, output = tmp_path / "table.csv", tmp_path / "new" / f"model.{kind}"
    assert predict.main([str(digits_run.path), str(png), "--kernels=plain", f"--output={table}"]) == 0
    assert export.main([str(digits_run.path), "--output", str(output)]) == 0
    names, probabilities = OPEN[kind](output)
    found = np.asarray(probabilities(images))
    np.testing.assert_allclose(found, digits_run.predict(images), atol=1e-4)
    _, label, probability = table.read_text().splitlines()[1].split(",")
    assert (label, float(probability)) == (names[found[0].argmax()], pytest.approx(found[0].max(), abs=1e-4))
    assert list(output.parent.iterdir()) == [output]


def test_a_path_with_glob_characters_is_written(kind, tmp_path):
    export_run(untrained(with_layers())[0], kind, tmp_path / "a[1]*")
    assert OPEN[kind]((tmp_path / "a[1]*").rename(tmp_path / "plain"))[0] == list(NAMES)


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], "exists"), (["--format", "tflite"], "Make the two agree")],
    ids=["exists", "ending"],
)
def test_a_bad_output_is_refused_and_left_alone(digits_run, flags, words, tmp_path, capsys):
    (output := tmp_path / "model.onnx").write_text("mine")
    assert export.main([str(digits_run.path), "--output", str(output), *flags]) == 2
    assert words in capsys.readouterr().err and output.read_text() == "mine"


def test_a_missing_converter_names_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"cnn_raw\[onnx\]"):
        exporting.writer("onnx")


class Digamma(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.math.digamma(x + 1)


class Noisy(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.nn.dropout(x, 0.5)


@pytest.mark.parametrize("kind", ["tflite", "onnx"], indirect=True)
def test_an_operation_that_the_format_lacks_is_named_and_nothing_is_written(kind, tmp_path, capfd):
    with pytest.raises(UserError, match="Digamma"):
        export_run(untrained(with_layers(Digamma()))[0], kind, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    assert not capfd.readouterr().err


def test_an_export_that_gives_other_answers_is_not_written(tmp_path):
    with pytest.raises(UserError, match="differ"):
        export_run(untrained(with_layers(Noisy()))[0], "saved_model", tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_wrong_export_is_caught_though_the_network_is_certain(tmp_path):
    class Certain(nn.Layer):
        def __call__(self, x, *, training, seed=None):
            return 0 * x + tf.one_hot(0, x.shape[1]) * (30 if tf.executing_eagerly() else 20)

    def model(classes):
        return nn.Sequential(nn.Flatten(), nn.Dense(classes), Certain())

    with pytest.raises(UserError, match=r"logarithms by 1\.0e\+01"):
        export_run(untrained(Recipe(model))[0], "saved_model", tmp_path / "model")

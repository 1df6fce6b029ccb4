"""The worked examples pass `check`, learn, and compute what their papers say."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

from cnn_raw import Recipe, check, fit, nn
from cnn_raw.engine.build import build_model
from cnn_raw.engine.step import Learner
from cnn_raw.experiment.export import export_run
from cnn_raw.recipes import resolve
from cnn_raw.recipes.references import follow

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("*.py"))
SEED = tf.constant([1, 2], tf.int64)


def example(reference):
    return follow(f"{ROOT}/examples/{reference}")


def small(classes):
    return nn.Sequential(nn.Conv2D(8, stride=2), nn.ReLU(), nn.Flatten(), nn.BatchNorm(), nn.Dense(classes))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_passes_check_learns_and_exports(name, tmp_path):
    path = str(ROOT / "examples" / name)
    recipe, flags = resolve(path).replace(data="digits", limit=640, epochs=2, batch_size=32), []
    if name != "squeeze_excite.py":  # the rest keep `raw`'s network, which is slower than a test needs
        recipe, flags = recipe.replace(model=small), ["--model", f"{__file__}:small"]
    assert check.main(["--recipe", path, "--data", "digits", "--kernels", "plain", *flags]) == 0
    run = fit(recipe, tmp_path / "run", kernels="plain", quiet=True)
    assert run.result["test_accuracy"] > 0.6
    assert export_run(run, "saved_model", tmp_path / "model") < 1e-4


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_guide_quotes_the_example_as_it_is(name):
    source, guide = (ROOT / "examples" / name).read_text(), (ROOT / "docs/change-the-math.md").read_text()
    (quote,) = re.findall(rf"\(\.\./examples/{name}\).*?```py\n(.*?)```", guide, re.S)
    assert quote in source and len(source.splitlines()) <= 35


def test_squeeze_and_excitation_follows_its_formula():
    layer, x = (
        example("squeeze_excite.py:SqueezeExcite")(),
        np.random.default_rng(0).normal(size=(3, 4, 5, 8)),
    )
    layer.build(tf.constant(x), np.random.default_rng(1))
    down, up = (layer.gate.layers[k].w.numpy() for k in (1, 3))
    gains = special.expit(np.maximum(x.mean((1, 2)) @ down, 0) @ up)
    np.testing.assert_allclose(layer(tf.constant(x), training=True), x * gains[:, None, None])


def test_lion_follows_keras():
    start, *gradients = np.random.default_rng(0).normal(size=(9, 40)).astype(np.float32)
    ours, theirs, lion, twin = (
        tf.Variable(start),
        tf.Variable(start),
        example("lion.py:Lion")(),
        keras.optimizers.Lion(0.1),
    )
    lion.build([ours])
    for g in map(tf.constant, gradients):
        lion.apply([g], [ours], 0.1)
        twin.apply_gradients([(g, theirs)])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_mixup_blends_images_and_targets_alike_by_a_beta_share():
    targets = tf.one_hot(np.arange(4000) % 2, 2)
    x, blended = example("mixup.py:mixup")(targets[:, None, None], targets, SEED)
    np.testing.assert_array_equal(x[:, 0, 0], blended)
    deciles = np.histogram(np.sum(blended * targets, 1), np.linspace(0, 1, 11))[0]
    assert (
        stats.chisquare(deciles, 4000 * np.diff(stats.beta(0.2, 0.2).cdf(np.linspace(0, 1, 11)))).pvalue
        > 1e-3
    )
    loss = example("mixup.py:divergence")(tf.constant([[0.0, 1.0]]), tf.constant([[0.3, 0.7]]))
    assert loss[0].numpy() == pytest.approx(stats.entropy([0.3, 0.7], special.softmax([0, 1])), abs=1e-6)


def test_the_sharpness_aware_step_descends_by_the_gradient_uphill():
    x, targets = np.random.default_rng(0).normal(size=(6, 4)), np.eye(3)[np.arange(6) % 3]
    recipe = Recipe(lambda classes: nn.Dense(classes, bias=False), optimizer="sgd")
    learner = Learner(recipe, build_model(recipe, x, 3))
    w = learner.model.w.numpy()

    def gradient(w):
        return x.T @ (special.softmax(x @ w, 1) - targets) / len(x)

    example("sharpness_aware.py:step")(learner, tf.constant(x), tf.constant(targets), 0.5, SEED)
    uphill = w + 0.05 * gradient(w) / np.linalg.norm(gradient(w))
    np.testing.assert_allclose(learner.model.w, w - 0.5 * 1.9 * gradient(uphill))  # Nesterov's first step

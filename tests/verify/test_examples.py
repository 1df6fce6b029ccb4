"""The worked examples pass `check`, learn, and compute what their papers say."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special, stats

from cnn_raw import Recipe, check, fit, load_run, nn
from cnn_raw.analysis.checks import check_recipe
from cnn_raw.data import load_dataset
from cnn_raw.engine.build import build_model
from cnn_raw.engine.step import Learner
from cnn_raw.experiment.export import export_run
from cnn_raw.recipes import resolve
from cnn_raw.recipes.references import follow

ROOT = Path(__file__).parents[2]
FORMULAS = ["lion.py", "mixup.py", "sharpness_aware.py", "squeeze_excite.py"]
STEPS = ["accumulation.py", "adversarial.py", "distillation.py", "pruning.py"]
SEED = tf.constant([1, 2], tf.int64)


def example(reference):
    return follow(f"{ROOT}/examples/{reference}")


def small(classes):
    return nn.Sequential(nn.Conv2D(8, stride=2), nn.ReLU(), nn.Flatten(), nn.BatchNorm(), nn.Dense(classes))


@pytest.mark.parametrize("name", FORMULAS)
def test_an_example_passes_check_learns_and_exports(name, tmp_path):
    path = str(ROOT / "examples" / name)
    recipe, flags = resolve(path).replace(data="digits", limit=640, epochs=2, batch_size=32), []
    if name != "squeeze_excite.py":  # the rest keep `raw`'s network, which is slower than a test needs
        recipe, flags = recipe.replace(model=small), ["--model", f"{__file__}:small"]
    assert check.main(["--recipe", path, "--data", "digits", "--kernels", "plain", *flags]) == 0
    run = fit(recipe, tmp_path / "run", kernels="plain", quiet=True)
    assert run.result["test_accuracy"] > 0.6
    assert export_run(run, "saved_model", tmp_path / "model") < 1e-4


@pytest.mark.parametrize("name", FORMULAS)
def test_the_guide_quotes_the_example_as_it_is(name):
    source, guide = (ROOT / "examples" / name).read_text(), (ROOT / "docs/change-the-math.md").read_text()
    (quote,) = re.findall(rf"\(\.\./examples/{name}\).*?```py\n(.*?)```", guide, re.S)
    assert quote in source and len(source.splitlines()) <= 35


def test_the_guide_links_every_example_and_all_are_short():
    guide = (ROOT / "docs/change-the-math.md").read_text()
    lines = {path.name: len(path.read_text().splitlines()) for path in (ROOT / "examples").glob("*.py")}
    assert sorted(lines) == sorted([*FORMULAS, *STEPS, "own_loop.py"])
    assert all(f"(../examples/{name})" in guide for name in lines)
    assert lines.pop("own_loop.py") <= 80 and max(lines.values()) <= 45


def test_the_own_loop_learns_and_restores(tmp_path):
    digits = load_dataset("digits")
    train, test = digits.train.spread(1280), digits.test.spread(200)
    arrays = {"x_train": train.images, "y_train": train.labels, "x_test": test.images, "y_test": test.labels}
    np.savez(tmp_path / "few.npz", **arrays)
    command = [sys.executable, ROOT / "examples/own_loop.py", "--data", "few.npz", "--epochs", "4"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert float(re.search(r"restored weights: (.*)%", done.stdout + done.stderr)[1]) > 80


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    recipe = Recipe(small, data="digits", limit=640, epochs=3, batch_size=32)
    return fit(recipe, tmp_path_factory.mktemp("teacher"), kernels="plain", quiet=True)


def checked_and_trained(name, out, **settings):
    recipe = resolve(f"{ROOT}/examples/{name}:make", **settings)
    recipe = recipe.replace(model=small, data="digits", limit=640, epochs=4, batch_size=32, keep_every=1)
    assert [outcome for outcome in check_recipe(recipe, kernels="plain") if outcome.faults] == []
    return fit(recipe, out, kernels="plain", quiet=True)


def test_adversarial_training_keeps_its_most_robust_epoch(tmp_path, teacher):
    run = checked_and_trained("adversarial.py", tmp_path, radius=25)
    robust = [row["val_robust_accuracy"] for row in run.history]
    assert run.epoch == 1 + np.argmax(robust) and max(robust) < run.result["val_accuracy"]
    undefended = teacher.classifier.own_metrics(run.recipe.metrics, run.dataset().test)
    assert run.result["test_robust_accuracy"] > undefended["robust_accuracy"] + 0.1


def test_pruning_rewinds_and_keeps_the_sparse_network(tmp_path):
    run = checked_and_trained("pruning.py", tmp_path / "rewound", sparsity=0.8)
    assert np.mean(run.model.layers[-1].w == 0) == pytest.approx(0.8, abs=0.01)
    assert run.epoch == 4 and run.result["test_accuracy"] > 0.6
    still = run.recipe.replace(schedule=lambda step, steps: step < steps / 2)  # no update after the rewind
    end = fit(still, tmp_path / "still", kernels="plain", quiet=True).model.layers[-1].w.numpy()
    early = load_run(f"{run.path}@1", recipe=run.recipe, kernels="plain").model.layers[-1].w.numpy()
    np.testing.assert_array_equal(end[end != 0], early[end != 0])


def test_a_student_follows_its_teacher_and_opens_without_it(tmp_path, teacher):
    copy = shutil.copytree(teacher.path, tmp_path / "teacher")
    run = checked_and_trained("distillation.py", tmp_path / "student", teacher=str(copy), share=1.0)
    assert run.history[-1]["train_agreement"] > 0.8
    shutil.rmtree(copy)
    assert load_run(run.path, trust_code=True, kernels="plain").recipe.settings["share"] == 1


def test_accumulated_gradients_equal_a_larger_batch(tmp_path):
    assert checked_and_trained("accumulation.py", tmp_path / "small").result["test_accuracy"] > 0.6
    recipe = resolve(f"{ROOT}/examples/accumulation.py:make")
    recipe = recipe.replace(model=lambda k: nn.Sequential(nn.Flatten(), nn.Dense(k)), optimizer="sgd")
    recipe = recipe.replace(data="digits", limit=256, epochs=2, learning_rate=0.1)
    parts, whole = (
        fit(r, tmp_path / str(r.batch_size), kernels="plain", quiet=True).model.layers[1].w
        for r in (recipe, recipe.replace(step=None, batch_size=128))
    )
    np.testing.assert_allclose(parts, whole, atol=1e-6)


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

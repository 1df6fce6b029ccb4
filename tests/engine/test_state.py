"""Every variable that a step touches is trained and saved, or refused; statistics move only when meant to."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny

from cnn_raw import load_run, nn, optim
from cnn_raw.engine.build import build_model, make_optimizer
from cnn_raw.engine.frozen_front import FrozenFront
from cnn_raw.engine.step import Learner, train_step
from cnn_raw.errors import UserError

PIXELS = tiny.images(6, seed=3).images
eagerly_too = pytest.mark.parametrize("eager", [False, True])


class Holder(nn.Layer):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, *, training, seed=None):
        return self.inner(x, training=training)


def keras_net(classes):
    layers = (
        keras.layers.Conv2D(4, 3),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.Dropout(0.1),
    )
    return nn.Sequential(Holder(keras.Sequential(layers)), nn.GlobalAvgPool(), nn.Dense(classes))


def resumed(recipe, folder, monkeypatch, step=6, **options):
    tiny.stop_at(step, signal.SIGINT, recipe, folder, monkeypatch, **options)
    return tiny.train(recipe, folder, resume=True, **options)


def test_a_keras_model_in_a_layer_is_trained_saved_and_resumed(tmp_path, monkeypatch):
    recipe = tiny.RECIPE.replace(
        model=keras_net, learning_rate=0.05, epochs=5, keep_every=5, layer_stats=True
    )
    run = tiny.train(recipe, tmp_path / "a")
    assert run.result["test_accuracy"] > 0.9
    start, again = (load_run(f"{run.path}{at}", recipe=recipe, kernels="plain") for at in ("@0", ""))
    assert not np.allclose(
        tiny.values(start.model)["1 Holder/kernel"], tiny.values(run.model)["1 Holder/kernel"]
    )
    np.testing.assert_array_equal(again.logits(PIXELS), run.logits(PIXELS))
    assert tiny.outcome(resumed(recipe, tmp_path / "b", monkeypatch)) == tiny.outcome(run)


@eagerly_too
def test_what_a_step_keeps_on_the_learner_is_saved(tmp_path, monkeypatch, eager):
    def step(learner, x, targets, rate, seed):
        if not hasattr(learner, "sums"):
            with tf.init_scope():
                learner.sums = [tf.Variable(tf.zeros(w.shape)) for w in learner.weights]
        with tf.GradientTape() as tape:
            loss = learner.loss(logits := learner.logits(x, seed), targets)
        pairs = zip(learner.sums, learner.gradients(tape, loss), strict=True)
        learner.update([total.assign(0.5 * total + g) for total, g in pairs], rate)
        return loss, logits

    recipe = tiny.LINEAR.replace(step=step, epochs=2)
    unbroken = tiny.train(recipe, tmp_path / "a", eager=eager)
    assert tiny.outcome(resumed(recipe, tmp_path / "b", monkeypatch, eager=eager)) == tiny.outcome(unbroken)


def hiding_a_weight(classes):
    gain = tf.Variable(1.0, name="gain")
    return nn.Sequential(tiny.linear(classes), Holder(lambda x, training: gain * x))


def stray_recipes():
    temperature, count = tf.Variable(1.0, name="temperature"), tf.Variable(0.0, False, name="count")
    shared, generator = tiny.linear(3), tf.random.Generator.from_seed(0)

    def counting_loss(logits, targets):
        return nn.cross_entropy(logits, targets) + 0 * count.assign_add(1)

    return {
        "gain": {"model": hiding_a_weight},
        "temperature": {"loss": lambda logits, targets: nn.cross_entropy(logits / temperature, targets)},
        "count": {"loss": counting_loss},
        "StateVar": {"augment": lambda x, targets, seed: (x + generator.normal(x.shape), targets)},
        "same variable 2 Dense/b": {"model": lambda classes: shared},
    }


@eagerly_too
@pytest.mark.parametrize("named", stray_recipes())
def test_a_variable_that_the_run_cannot_hold_is_refused_by_name(tmp_path, named, eager):
    with pytest.raises(UserError, match=named):
        tiny.train(tiny.LINEAR.replace(**stray_recipes()[named]), tmp_path / "run", eager=eager)
    assert not (tmp_path / "run").exists()


def test_what_a_layer_keeps_outside_its_variables_must_come_out_the_same(tmp_path):
    class Centre(nn.Layer):
        def build(self, x, rng):
            self.mean = float(tf.reduce_mean(x))

        def __call__(self, x, *, training, seed=None):
            return x - self.mean

    with pytest.raises(UserError, match="layer 1 Centre comes out otherwise"):
        tiny.train(tiny.RECIPE.replace(model=lambda k: nn.Sequential(Centre(), tiny.linear(k))), tmp_path)


def test_a_loss_with_a_weight_is_trained_and_starts_afresh_each_run(tmp_path):
    class Tempered(tf.Module):
        def __init__(self):
            self.sharpness = tf.Variable(1.0)

        def __call__(self, logits, targets):
            return nn.cross_entropy(self.sharpness * logits, targets)

    recipe = tiny.LINEAR.replace(loss=Tempered(), epochs=1)
    a, b, plain = (
        tiny.outcome(tiny.train(r, tmp_path / str(k), eager=True))
        for k, r in enumerate((recipe, recipe, recipe.replace(loss="cross_entropy")))
    )
    assert a == b != plain


def test_a_teacher_is_not_trained(tmp_path, monkeypatch):
    teacher = tiny.train(tiny.LINEAR, tmp_path / "teacher", eager=True)
    before = tiny.values(teacher.model)

    def step(learner, x, targets, rate, seed):
        with tf.GradientTape() as tape:
            logits = learner.logits(x, seed)
            loss = learner.loss(logits, tf.nn.softmax(teacher.model(x, training=False)))
        learner.update(learner.gradients(tape, loss), rate)
        return loss, logits

    recipe = tiny.LINEAR.replace(step=step, epochs=2)
    unbroken = tiny.train(recipe, tmp_path / "a")
    assert tiny.outcome(resumed(recipe, tmp_path / "b", monkeypatch)) == tiny.outcome(unbroken)
    np.testing.assert_equal(tiny.values(teacher.model), before)
    teacher.model.layers[1].b.assign_add([1, 0, 0])
    with pytest.raises(UserError, match="variable b from outside the run"):
        tiny.train(recipe.replace(epochs=3), tmp_path / "b", resume=True)


def in_inference(learner, x, targets, rate, seed):
    with tf.GradientTape() as tape:
        loss = learner.loss(logits := learner.model(x, training=False), targets)
    learner.update(learner.gradients(tape, loss), rate)
    return loss, logits


class AlwaysInference(nn.Sequential):
    def __call__(self, x, *, training, seed=None):
        return super().__call__(x, training=False)


@pytest.mark.parametrize(
    "change", [{"step": in_inference}, {"model": lambda k: AlwaysInference(tiny.net(k))}]
)
def test_a_batch_norm_that_never_trains_keeps_its_statistics(tmp_path, change):
    run = tiny.train(tiny.RECIPE.replace(epochs=1, layer_stats=True, **change), tmp_path, eager=True)
    (norm,) = (layer for layer in run.model.submodules if isinstance(layer, nn.BatchNorm))
    assert not norm.mean.numpy().any() and (norm.variance.numpy() == 1).all() and norm.beta.numpy().any()


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_frozen_layers_do_not_change_and_pass_the_gradient_on(tmp_path, precision):
    def model(classes):
        middle = nn.Frozen(nn.Conv2D(3), nn.BatchNorm(), nn.Dropout(0.5))
        return nn.Sequential(nn.Conv2D(2), middle, tiny.linear(classes))

    recipe = tiny.RECIPE.replace(model=model, epochs=1, keep_every=1, weight_decay=0.1, l2=0.1, average=0.5)
    run = tiny.train(recipe.replace(precision=precision, layer_stats=True), tmp_path, eager=True)
    start, end = tiny.values(load_run(f"{tmp_path}@0", recipe=recipe).model), tiny.values(run.model)
    assert {name[0] for name in end if (start[name] != end[name]).any()} == {"1", "3"}


def test_frozen_keeps_the_weights_of_a_stored_run(tmp_path):
    source = tiny.train(tiny.RECIPE.replace(epochs=1), tmp_path / "a", eager=True)
    trained = tiny.values(source.model)
    recipe = tiny.RECIPE.replace(
        model=lambda k: nn.Sequential(nn.Frozen(*source.model.layers[:-1]), nn.Dense(k))
    )
    run = tiny.train(recipe.replace(epochs=1, seed=1), tmp_path / "b", eager=True)
    np.testing.assert_array_equal(tiny.values(run.model)["1.1 Conv2D/w"], trained["1 Conv2D/w"])
    assert run.result["val_images_trained_on"] > 0


def test_a_frozen_front_is_computed_once_and_changes_no_result(tmp_path, monkeypatch):
    seen = []

    class Counting(nn.Layer):
        def __call__(self, x, *, training, seed=None):
            seen.append(len(x))
            return x

    def model(classes):
        front = nn.Frozen(Counting(), nn.Conv2D(4), nn.ReLU(), nn.GlobalAvgPool())
        return nn.Sequential(front, nn.BatchNorm(), nn.Dropout(0.2), nn.Dense(classes))

    def images_through_the_front(name, epochs):
        seen.clear()
        tiny.train(recipe.replace(epochs=epochs), tmp_path / name, eager=True)
        return sum(seen)

    recipe = tiny.RECIPE.replace(model=model, select="last", layer_stats=True)
    assert images_through_the_front("short", 1) == images_through_the_front("long", 3)
    again = resumed(recipe, tmp_path / "cut", monkeypatch, step=4, eager=True)
    assert tiny.rows(again.path) == tiny.rows(tmp_path / "long")
    monkeypatch.setattr("cnn_raw.engine.frozen_front.MOST_BYTES", 0)
    monkeypatch.delattr(FrozenFront, "remember")
    whole = tiny.train(recipe, tmp_path / "whole", eager=True)
    assert tiny.rows(whole.path) == [pytest.approx(row, rel=1e-4) for row in tiny.rows(again.path)]


@pytest.mark.parametrize("first", [nn.PatchWhitening, lambda: nn.Conv2D(4)], ids=["from data", "fixed"])
def test_a_front_that_starts_early_uses_the_weights_that_are_trained_behind(tmp_path, first):
    def model(classes):
        return nn.Sequential(nn.Frozen(first(), nn.ReLU(), nn.GlobalAvgPool()), nn.Dense(classes))

    recipe = tiny.RECIPE.replace(model=model, epochs=2)
    early, plain = (tiny.train(recipe, tmp_path / kernels, kernels=kernels) for kernels in ("auto", "plain"))
    assert tiny.rows(early.path) == [pytest.approx(row, rel=1e-3) for row in tiny.rows(plain.path)]


def test_a_last_batch_of_one_image_does_not_set_the_statistics(tmp_path):
    """With a momentum of 0.6 and no refresh, as in the fast recipes."""
    recipe = tiny.RECIPE.replace(model=lambda k: nn.Sequential(nn.BatchNorm(0.6), tiny.linear(k)))
    recipe = recipe.replace(val_fraction=0, refresh_batches=0, batch_size=64, epochs=2)
    run = tiny.train(recipe, tmp_path, dataset=tiny.dataset(513), eager=True)
    variance = np.var(run.normalizer(run.dataset().train.images))
    assert run.model.layers[0].variance[0].numpy() == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize(
    ("own", "flag", "expected"),
    [
        ((5e-4, 0), 1e-3, [1e-3, 0]),
        ((5e-4, 0), 0, [0, 0]),
        ((5e-4, 0), None, [5e-4, 0]),
        ((0, 0), 0.1, [0.1, 0.1]),
    ],
)
def test_weight_decay_spares_an_exempt_group(own, flag, expected):
    groups = optim.Groups(*(optim.Group(bool, optim.SGD(weight_decay=decay)) for decay in own))
    made = make_optimizer(tiny.RECIPE.replace(optimizer=groups, weight_decay=flag))
    assert [part.weight_decay for part in made.optimizers] == expected


class Annealing:
    def __init__(self, change, **held):
        self.change, self.factor = change, 1.0
        vars(self).update(held)

    def __call__(self, learner, x, targets, rate, seed):
        return train_step(learner, x, targets, rate * self.factor, seed)

    def after_epoch(self, learner, row):
        self.change(self, learner)


def test_a_plain_attribute_of_a_step_acts_and_is_resumed(tmp_path, monkeypatch):
    recipe = tiny.LINEAR.replace(step=Annealing(lambda step, _: setattr(step, "factor", step.factor / 2)))
    halved = tiny.train(tiny.LINEAR.replace(schedule=lambda step, steps: 0.5 ** (step // 4)), tmp_path / "a")
    assert (
        resumed(recipe, tmp_path / "b", monkeypatch).result["weights_sha256"]
        == halved.result["weights_sha256"]
    )


def shared_state():
    tau = tf.Variable(1.0, trainable=False, name="tau")

    def model(classes):
        layer = Holder(lambda x, training: x / tau)
        layer.tau = tau
        return nn.Sequential(layer, tiny.linear(classes))

    step = Annealing(lambda step, _: step.tau.assign(0.1), tau=tau)
    return {
        "same variable 1 Holder/tau": {"model": model, "step": step},
        "tau .* also used elsewhere": {"loss": lambda z, t: nn.cross_entropy(z / tau, t), "step": step},
        "beta1 of the optimizer": {
            "step": Annealing(lambda _, learner: setattr(learner.optimizer, "beta1", 0))
        },
    }


@pytest.mark.parametrize("named", shared_state())
def test_state_that_would_not_act_is_refused(tmp_path, named):
    with pytest.raises(UserError, match=named):
        tiny.train(tiny.LINEAR.replace(**shared_state()[named]), tmp_path)


class Aware(nn.Sequential):
    """Looks at the classes of its layers, and leaves a penalty behind."""

    def __call__(self, x, *, training, seed=None):
        for layer in self.layers:
            x = layer(x, training=training) + (x if isinstance(layer, nn.ReLU) else 0)
        self.penalty = tf.reduce_mean(tf.cast(x, tf.float32) ** 2)
        return x


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
def test_a_model_that_is_looked_into_is_the_same_model(precision):
    relu, x = nn.ReLU(), tf.constant(np.random.default_rng(0).normal(size=(4, 5)), tf.float32)
    recipe = tiny.RECIPE.replace(
        model=lambda k: Aware(nn.Dense(4), relu, nn.Dense(k), relu), precision=precision
    )
    learner = Learner(recipe, build_model(recipe, x, 3))
    with tf.GradientTape() as tape:
        logits, outputs = learner.activations(x, None)
    assert all(np.any(g) for g in learner.gradients(tape, learner.model.penalty))
    np.testing.assert_array_equal(logits, learner.logits(x, None))
    assert list(outputs) == ["1 Dense", "2 ReLU", "3 Dense", "4 ReLU"]


def test_a_stored_runs_layers_bring_their_weights_constants_and_normalizer(tmp_path):
    class RandomFeatures(nn.Layer):
        def build(self, x, rng):
            self.mix = tf.constant(rng.normal(size=(x.shape[-1], 6)), x.dtype)

        def __call__(self, x, *, training, seed=None):
            return x @ self.mix

    first = tiny.RECIPE.replace(
        model=lambda k: nn.Sequential(nn.Flatten(), RandomFeatures(), nn.Dense(5), nn.Dense(k))
    )
    source = tiny.train(first.replace(epochs=1, normalize="standard"), tmp_path / "a", eager=True)

    def model(classes):
        layers = load_run(source.path, recipe=first).model.layers
        return nn.Sequential(nn.Frozen(*layers[:3]), layers[3])

    run = tiny.train(
        first.replace(model=model, epochs=1, seed=1, learning_rate=1e-12), tmp_path / "b", eager=True
    )
    np.testing.assert_allclose(run.logits(PIXELS), source.logits(PIXELS), atol=1e-4)

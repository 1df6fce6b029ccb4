"""Optimizers, clipping, averaging and schedules, against Keras or a NumPy statement of the formula."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as k

from cnn_raw import optim
from cnn_raw.optim.muon import orthogonalize

SHAPES = [(3, 3, 2, 4), (2, 5), (4,)]
RATE = 0.05
TABLE = {
    "sgd": (optim.SGD, lambda: k.SGD(RATE)),
    "momentum": (lambda: optim.SGD(0.9), lambda: k.SGD(RATE, 0.9)),
    "nesterov": (lambda: optim.SGD(0.85, nesterov=True), lambda: k.SGD(RATE, 0.85, nesterov=True)),
    "sgd with decay": (lambda: optim.SGD(0.9, weight_decay=0.1), lambda: k.SGD(RATE, 0.9, weight_decay=0.1)),
    "adam": (optim.Adam, lambda: k.Adam(RATE)),
    "adam with other settings": (lambda: optim.Adam(0.8, 0.9, 1e-8), lambda: k.Adam(RATE, 0.8, 0.9, 1e-8)),
    "adamw": (lambda: optim.Adam(weight_decay=0.1), lambda: k.AdamW(RATE, weight_decay=0.1)),
}


def draw(seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [(scale * rng.normal(size=shape)).astype(np.float32) for shape in SHAPES]


def descend(optimizer, scale=1.0, rate=RATE, steps=5):
    weights = [tf.Variable(w) for w in draw(0, scale)]
    optimizer.build(weights)
    for step in range(steps):
        optimizer.apply(draw(step + 1, scale), weights, tf.constant(rate))
    return weights


def assert_all_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())


@pytest.mark.parametrize("scale", [1, 1e-6], ids=["usual", "tiny"])  # tiny ones show where epsilon goes
@pytest.mark.parametrize("row", TABLE)
def test_five_steps_follow_keras(row, scale):
    optimizer, twin = (make() for make in TABLE[row])
    weights = [tf.Variable(w) for w in draw(0, scale)]
    for step in range(5):
        twin.apply_gradients(zip(map(tf.constant, draw(step + 1, scale)), weights, strict=True))
    assert_all_close(descend(optimizer, scale), weights)


@pytest.mark.parametrize("decay_vectors", [True, False])
@pytest.mark.parametrize("coupled", [True, False])
@pytest.mark.parametrize(
    ("make", "make_twin"),
    [
        (partial(optim.SGD, 0.9, nesterov=True), partial(k.SGD, RATE, 0.9, True)),
        (optim.Adam, partial(k.Adam, RATE)),
    ],
    ids=["sgd", "adam"],
)
def test_coupled_decay_is_an_l2_penalty_and_vectors_can_be_spared(make, make_twin, coupled, decay_vectors):
    weights, twin = [tf.Variable(w) for w in draw(0)], make_twin()
    decays = [0.3, 0.3, 0.3 * decay_vectors]
    for step in range(5):
        with tf.GradientTape() as tape:
            penalty = sum(decay * tf.nn.l2_loss(w) for decay, w in zip(decays, weights, strict=True))
        pulls = tape.gradient(penalty, weights)
        gradients = [g + coupled * pull for g, pull in zip(draw(step + 1), pulls, strict=True)]
        twin.apply_gradients(zip(gradients, weights, strict=True))
        for w, pull in zip(weights, pulls, strict=True):
            w.assign_sub((not coupled) * RATE * pull)
    assert_all_close(descend(make(weight_decay=0.3, coupled=coupled, decay_vectors=decay_vectors)), weights)


def test_a_weight_without_a_gradient_stays():
    optimizer, weights = optim.Adam(weight_decay=0.5), [tf.Variable(1.0), tf.Variable(1.0)]
    optimizer.build(weights)
    optimizer.apply([None, tf.constant(2.0)], weights, 0.1)
    np.testing.assert_allclose(weights, [1, 1 - 0.1 * (1 + 0.5)], rtol=1e-5)


def by_singular_values(g, iterations):
    """A Newton-Schulz step is a polynomial in each singular value."""
    u, s, vt = np.linalg.svd(g / np.linalg.norm(g), full_matrices=False)
    for _ in range(iterations):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.parametrize("shape", [(18, 4), (4, 18), (5, 5), (7, 1)])
def test_orthogonalizing_moves_only_the_singular_values_towards_one(shape):
    g = np.random.default_rng(0).normal(size=shape)
    result = orthogonalize(tf.constant(g), 5).numpy()
    np.testing.assert_allclose(result, by_singular_values(g, 5), atol=1e-5)
    np.testing.assert_allclose(np.linalg.svd(result, compute_uv=False), 1, atol=0.35)


def test_orthogonalizing_a_zero_gradient_gives_zero():
    np.testing.assert_array_equal(orthogonalize(tf.zeros((6, 3)), 3), 0)


@pytest.mark.parametrize("renormalize", [True, False])
def test_muon_follows_its_formula(renormalize):
    expected = []
    for index, w in enumerate(draw(0)):
        v = 0
        for step in range(5):
            g = draw(step + 1)[index].astype(np.float64)
            v = 0.6 * v + g
            direction = g + 0.6 * v
            if w.ndim > 1:
                direction = by_singular_values(direction.reshape(-1, w.shape[-1]), 3).reshape(w.shape)
                w = w * np.sqrt(w.shape[-1]) / np.linalg.norm(w) if renormalize else w
            w = w - RATE * (direction + 0.1 * w)
        expected.append(w)
    assert_all_close(descend(optim.Muon(renormalize=renormalize, weight_decay=0.1)), expected)


def test_each_group_moves_as_its_optimizer_would_alone():
    groups = optim.Groups(
        optim.Group(lambda w: w.shape.rank == 4, optim.Muon(), 3.0), optim.Group(lambda w: True, optim.Adam())
    )
    expected = [descend(optim.Muon(), rate=3 * RATE)[0], *descend(optim.Adam())[1:]]
    assert_all_close(descend(groups), expected)


def test_a_weight_that_no_group_selects_is_refused():
    with pytest.raises(ValueError, match=r"no Group selects .*\(2, 5\)"):
        descend(optim.Groups(optim.Group(lambda w: w.shape.rank == 4, optim.SGD())))


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_equals_keras(limit):
    weights, gradients = [tf.Variable(tf.zeros(shape)) for shape in SHAPES], [*map(tf.constant, draw(1))]
    k.SGD(1.0, global_clipnorm=limit).apply_gradients(zip(gradients, weights, strict=True))
    *clipped, missing = optim.clip_by_norm([*gradients, None], limit)
    assert missing is None
    assert_all_close(clipped, [-w for w in weights])


def test_clipping_a_zero_gradient_gives_zero():
    np.testing.assert_array_equal(optim.clip_by_norm([tf.zeros(3)], 1.0)[0], 0)


@pytest.mark.parametrize("decay", [0.0, 0.7, 1.0])
def test_the_weight_average_counts_old_weights_less_and_the_start_not_at_all(decay):
    weights = [tf.Variable(w) for w in draw(0)]
    average = optim.WeightAverage(weights, decay)
    history = [draw(step + 1) for step in range(4)]
    for values in history:
        average.update([tf.Variable(value) for value in values])
    counts = decay ** np.array([3, 2, 1, 0])
    assert_all_close(average.means, [np.average(values, 0, counts) for values in zip(*history, strict=True)])


@pytest.mark.parametrize(
    ("schedule", "twin"),
    [
        (optim.constant, lambda step: 1),
        (optim.linear, k.schedules.PolynomialDecay(1.0, 20, 0.0)),
        (optim.cosine, k.schedules.CosineDecay(1.0, 20)),
        (optim.inverse_time(0.3), k.schedules.InverseTimeDecay(1.0, 1, 0.3)),
        (optim.step_decay(0.5, 0.75), k.schedules.PiecewiseConstantDecay([9, 14], [1.0, 0.1, 0.01])),
    ],
)
def test_schedules_equal_keras(schedule, twin):
    assert_all_close([[schedule(step, 20) for step in range(20)]], [[twin(step) for step in range(20)]])


@pytest.mark.parametrize("shares", [(), (30, 60), ([0.5, 0.75],)])
def test_step_decay_refuses_what_is_not_a_share_of_the_run(shares):
    with pytest.raises(ValueError, match="shares of the run"):
        optim.step_decay(*shares)


def test_warm_up_rises_then_runs_the_whole_schedule():
    factors = [optim.warm_up(optim.linear, 0.5)(step, 8) for step in range(8)]
    assert factors == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("steps", [1, 2, 3, 50])
@pytest.mark.parametrize("share", [0, 0.2, 1])
def test_warm_up_wastes_no_step_of_a_short_run(steps, share):
    assert all(0 < optim.warm_up(optim.cosine, share)(step, steps) <= 1 for step in range(steps))

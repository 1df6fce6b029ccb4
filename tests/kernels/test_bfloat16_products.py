"""Products of pairs of bfloat16. Factors that are rounded already must give what float32 gives."""

import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import kernels
from cnn_raw.kernels.graph import plan, program, schedule, spreading
from cnn_raw.kernels.loops.pairs import PAIRS_PAY
from cnn_raw.kernels.rules import convolution, products

pytestmark = pytest.mark.skipif(not PAIRS_PAY, reason="this processor has no quick products of bfloat16")


def rounded(x):
    return tf.cast(tf.cast(x, tf.bfloat16), tf.float32)


@pytest.mark.parametrize("seed", range(24))
def test_both_factors_are_rounded_and_the_sums_are_not(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(products, "USES", 1)
    monkeypatch.setattr(convolution, "FEW", 100)  # so that Winograd's method is never chosen
    if seed % 4 == 3:  # cut by rows and filters, too
        monkeypatch.setattr(spreading, "JOB", 2)
        for module in (plan, schedule, program):
            monkeypatch.setattr(module, "cores", lambda: 7)
    size, stride = rng.choice([(1, 1), (1, 1), (1, 2), (2, 2), (3, 1), (3, 2), (5, 3)]).tolist()
    channels, filters = rng.choice([1, 2, 3, 6, 32, 50, 96], 2).tolist()
    x = rng.normal(size=(rng.integers(1, 8), *rng.integers(size, 20, 2), channels))
    w, padding = rng.normal(size=(size, size, channels, filters)), rng.choice(["SAME", "VALID"])

    def passes(x, w, dy):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = tf.nn.conv2d(x, w, stride, padding)
        return [y, *tape.gradient(y, [x, w], dy)]

    given = [tf.constant(a, tf.float32) for a in (x, w)]
    given.append(tf.constant(rng.normal(size=tf.nn.conv2d(*given, stride, padding).shape), tf.float32))
    got = tf.function(kernels.accelerate(passes, bfloat16=True), autograph=False)(*given)
    exact, halved = passes(*given), passes(*map(rounded, given))
    for k, paired in enumerate((channels % 2 == 0, filters % 2 == 0, True)):
        expected = (halved if paired else exact)[k]
        np.testing.assert_allclose(got[k], expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_weights_that_few_pixels_use_and_an_optimizers_products_stay_float32():
    x, w = (tf.random.stateless_normal(shape, [1, 2]) for shape in ((4, 2, 2, 8), (300, 8)))

    def function(x, w):
        return tf.matmul(x, w, transpose_b=True), tf.matmul(w, w, transpose_a=True)

    got = tf.function(kernels.accelerate(function, bfloat16=True), autograph=False)(x, w)
    for a, b in zip(got, function(x, w), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * np.abs(b).max())

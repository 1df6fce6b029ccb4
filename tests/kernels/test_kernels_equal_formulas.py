"""The fast kernels against the same function traced as it stands."""

import numpy as np
import pytest
import tensorflow as tf

from cnn_raw import kernels, nn, optim
from cnn_raw.kernels import convolution, emission, plan, warm_up

TOLERANCE = 3e-4  # of the largest value


def passes(layer, x, training=True):
    """Returns a function of (x, upstream) that gives the output and every gradient, and its arguments."""
    rng = np.random.default_rng(0)
    x = tf.constant(x, tf.float32)
    layer.build(x, rng)
    for w in layer.trainable_variables:
        w.assign_add(rng.normal(0, 0.1, w.shape))

    def both(x, upstream):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=training, seed=tf.constant([3, 5], tf.int64))
        return [y, *tape.gradient(y, [x, *layer.trainable_variables], upstream)]

    return both, (x, tf.constant(rng.normal(size=layer(x, training=False).shape), tf.float32))


def fast(function):
    return tf.function(kernels.accelerate(function), autograph=False)


def assert_agree(function, arguments):
    got, expected = fast(function)(*arguments), tf.function(function, autograph=False)(*arguments)
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max())


def operations(function, arguments):
    graph = fast(function).get_concrete_function(*arguments).graph.as_graph_def()
    return {node.op for part in (graph.node, *(f.node_def for f in graph.library.function)) for node in part}


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


@pytest.mark.parametrize("seed", range(14))
def test_convolutions_of_random_shapes(seed):
    rng = np.random.default_rng(seed)
    size, stride = int(rng.choice([1, 2, 3, 3, 3, 3, 5])), int(rng.choice([1, 1, 1, 2]))
    layer = nn.Conv2D(int(rng.integers(1, 40)), size, stride=stride, padding=rng.choice(["SAME", "VALID"]))
    shape = rng.integers(1, 8), *rng.integers(size, 34, 2), rng.choice([1, 3, 17, 32])
    assert_agree(*passes(layer, noise(*shape)))


@pytest.mark.parametrize("taps", [(1, 3), (3, 2), (5, 3), (4, 4), (7, 7)])
def test_filters_that_are_not_square_or_odd_or_small(taps):
    def both(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = tf.nn.conv2d(x, w, 1, "SAME")
            loss = tf.reduce_sum(tf.sin(y / 20))
        return [y, *tape.gradient(loss, [x, w])]

    assert_agree(
        both, [tf.constant(noise(*shape), tf.float32) for shape in ((6, 17, 12, 24), (*taps, 24, 20))]
    )


def test_shapes_that_do_not_fit_are_refused():
    x, w = tf.ones([2, 8, 8, 4]), tf.ones([3, 3, 4, 4])
    with pytest.raises(tf.errors.OpError):
        fast(lambda x: tf.nn.conv2d_transpose(x, w, [2, 64, 64, 4], 1))(x)

    def misdeclared(x):
        smaller = tf.numpy_function(lambda x: x[:, :2], [x], x.dtype)
        smaller.set_shape(x.shape)
        return tf.nn.conv2d(smaller, w, 1, "SAME")

    with pytest.raises(tf.errors.InvalidArgumentError, match="not of its static shape"):
        fast(misdeclared)(x)


def test_empty_images():
    def function(x):
        y = tf.nn.conv2d(x[:, :0], tf.ones([3, 3, 4, 4]), 1, "SAME")
        return y, tf.nn.max_pool2d(x[..., :0], 2, 2, "SAME"), tf.reduce_mean(x[..., :0], [0, 1, 2])

    assert [y.shape for y in fast(function)(tf.ones([2, 8, 8, 4]))] == [(2, 0, 8, 4), (2, 4, 4, 0), (0,)]


def test_tensorflow_convolves_where_it_hides_its_c_interface(monkeypatch):
    monkeypatch.setattr(convolution, "AVAILABLE", False)
    function, arguments = passes(nn.Conv2D(8), noise(4, 8, 8, 8))
    assert "Conv2D" in operations(function, arguments)
    assert_agree(function, arguments)


@pytest.mark.parametrize("side", [8, 32])
def test_the_largest_tiles_on_wide_positive_inputs(side):
    function, arguments = passes(nn.Conv2D(64), np.abs(noise(256 // side, side, side, 128)))
    assert not any(name.startswith("Conv2D") for name in operations(function, arguments))
    assert_agree(function, arguments)


@pytest.mark.parametrize("seed", range(8))
def test_pools_of_random_shapes_with_ties(seed):
    rng = np.random.default_rng(seed)
    pool = nn.AvgPool if seed == 7 else nn.MaxPool
    layer = pool(2 + seed % 2, stride=2 if seed > 4 else None, padding=rng.choice(["SAME", "VALID"]))
    assert_agree(*passes(layer, rng.integers(-3, 1, (3, *rng.integers(3, 12, 2), 5))))


class Gate(nn.Layer):
    """Uses operations that have no rule, a mean over each image, and a sum over channels."""

    def build(self, x, rng):
        self.w = tf.Variable(tf.ones(x.shape[-1]))

    def __call__(self, x, *, training, seed=None):
        gate = tf.sigmoid(tf.reduce_mean(x, [1, 2], keepdims=True) * self.w)
        return tf.cumsum(tf.reverse(x * gate, [2]), 1) / tf.reduce_sum(tf.square(x), -1, keepdims=True)


class Peak(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.reduce_max(x, [1, 2], keepdims=True)


class Branching(nn.Layer):
    def __call__(self, x, *, training, seed=None):
        return tf.cond(tf.reduce_mean(x) > -9, lambda: tf.nn.silu(x), lambda: x)


def conv(filters=16, **settings):
    return nn.Conv2D(filters, bias=False, **settings)


NETWORKS = {
    "norm": lambda: [conv(), nn.BatchNorm(), nn.SiLU(), nn.Dropout(0.3), conv(), nn.GlobalMaxPool()],
    "residual": lambda: [conv(), nn.Residual(conv(), nn.GELU()), nn.BatchNorm(), nn.GlobalAvgPool()],
    "own": lambda: [conv(), Gate(), conv(), Branching(), nn.Flatten(), nn.Dense(7)],
    "peak": lambda: [conv(), nn.BatchNorm(), nn.SiLU(), Peak(), nn.Flatten(), nn.Dense(3)],
    "kinks": lambda: [nn.LeakyReLU(), nn.MaxPool(), nn.ReLU(), nn.Flatten(), nn.Dense(9)],
}


@pytest.mark.parametrize(("name", "batch"), [*((name, 7) for name in NETWORKS), ("norm", 1), ("own", 1)])
def test_layers_in_a_row_on_uneven_chunks(name, batch, monkeypatch):
    monkeypatch.setattr(convolution, "CHUNK", 2**12)
    monkeypatch.setattr(convolution, "BLOCK", 3)
    assert_agree(*passes(nn.Sequential(*NETWORKS[name]()), noise(batch, 9, 6, 3)))


@pytest.mark.parametrize("batch", [1, 4])
def test_inference(batch):
    assert_agree(*passes(nn.Sequential(*NETWORKS["norm"]()), noise(batch, 8, 8, 3), training=False))


@pytest.mark.parametrize(("batch", "inputs", "units"), [(33, 1500, 401), (1500, 129, 101)])
def test_large_dense_layers(batch, inputs, units):
    assert_agree(*passes(nn.Sequential(nn.Flatten(), nn.Dense(units)), noise(batch, 1, 1, inputs)))


def test_batch_norm_keeps_a_tiny_spread_about_a_large_mean():
    x, layer = (1e4 + 0.1 * noise(6, 8, 8, 4)).astype(np.float32), nn.BatchNorm(momentum=0)
    layer.build(tf.constant(x), None)
    fast(lambda x: layer(x, training=True))(x)
    np.testing.assert_allclose(layer.variance, x.astype(np.float64).var((0, 1, 2)), rtol=0.01)


@pytest.mark.parametrize("place", range(4))
def test_a_nan_comes_through_a_pool(place):
    x = np.ones((2, 2, 2, 16), np.float32)
    x[0, place // 2, place % 2] = np.nan
    y = fast(lambda x: nn.MaxPool()(x, training=True))(x)
    assert np.isnan(y[0]).all() and np.isfinite(y[1]).all()


def test_variables_change_in_the_order_written():
    def train(compile):
        model, optimizer = nn.Sequential(conv(), nn.BatchNorm(), nn.Flatten(), nn.Dense(64)), optim.SGD(0.9)
        x = tf.constant(noise(4, 6, 6, 3), tf.float32)
        model.build(x, np.random.default_rng(0))
        weights = model.trainable_variables
        optimizer.build(weights)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x, training=True) - 1))
            optimizer.apply(tape.gradient(loss, weights), weights, 0.1)
            return {"moved": tf.identity(weights[-1]), "nothing": None}

        step = compile(step)
        return [step(x)["moved"] for _ in range(3)] + list(model.variables)

    for a, b in zip(train(fast), train(tf.function), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=TOLERANCE * np.abs(b).max())


@pytest.mark.parametrize("cores", [1, 2, 3, 16])
def test_chunks_cover_the_batch_on_any_number_of_cores(cores, monkeypatch):
    monkeypatch.setattr(plan, "cores", lambda: cores)
    for batch in (2, 7, 32, 97, 100):
        first, second = plan.chunk_sizes(batch, 3), plan.chunk_sizes(batch, 20)
        assert sum(first) == batch and min(first) >= max(max(first) - 1, 1)
        assert len(first) % min(cores, batch) == 0
        parts = emission.regroup(tf.split(tf.range(batch), first), second)
        assert tuple(map(len, parts)) == second
        assert tf.concat(parts, 0).numpy().tolist() == list(range(batch))
    assert_agree(*passes(nn.Sequential(conv(), nn.BatchNorm(), conv()), noise(4, 5, 5, 3)))


def test_a_second_model_like_the_first_compiles_nothing_and_keeps_its_own_weights():
    def model():
        return nn.Sequential(conv(), nn.BatchNorm(), nn.SiLU())

    assert_agree(*passes(model(), noise(4, 5, 7, 3)))
    compiled, second = len(warm_up.COMPILED), model()
    function, arguments = passes(second, noise(4, 5, 7, 3))
    second.layers[1].gamma.assign(-second.layers[1].gamma)
    assert_agree(function, arguments)
    assert len(warm_up.COMPILED) == compiled > 0

"""Holds the fast kernels to plain TensorFlow on seeded random formulas, and their first and second gradients.

    python scripts/random_formulas.py [--first 0] [--count 2000]

A formula whose steps all round as IEEE 754 says must give the very same numbers. In any other, a division
or a tie can blow the rounding up. So the plain formula also runs with its rounded steps nudged, and the
fast one may stray only as far as those runs do. A NaN must stay a NaN.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable

from cnn_raw import startup

startup.tune(fast=True)

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from cnn_raw import kernels  # noqa: E402

TOLERANCE = 1e-4  # of the largest value, besides what the nudges explain
NUDGES = 0, 1, -1, 2, -2  # the seed of each run's nudges, and their sign
NUDGE = 2e-5  # of a value, or of the largest term of a sum

EXACT = {
    "negative": tf.negative,
    "abs": tf.abs,
    "square": tf.square,
    "floor": tf.floor,
    "round": tf.round,
    "sign": tf.sign,
    "leaky": lambda x: tf.where(x > 0, x, 0.2 * x),
    "clip": lambda x: tf.clip_by_value(x, -1, 2),
    "mask": lambda x: x * tf.cast(x > 0, x.dtype),
    "levels": lambda x: tf.floor(15 * x / 7),
    "stop": lambda x: x + tf.stop_gradient(tf.round(x) - x),
    "cancel": lambda x: (x + 1e4) - 1e4,
}
ROUNDED = {
    "exp": tf.exp,
    "expm1": tf.math.expm1,
    "log": tf.math.log,
    "log1p": tf.math.log1p,
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "erf": tf.math.erf,
    "erfc": tf.math.erfc,
    "softplus": tf.nn.softplus,
    "sqrt": tf.sqrt,
    "rsqrt": lambda x: tf.math.rsqrt(tf.abs(x) + 0.1),
    "reciprocal": tf.math.reciprocal,
    "cube": lambda x: x**3,
    "sin": lambda x: tf.sin(tf.clip_by_value(x, -9, 9)),
}
ACTIVATIONS = {f.__name__: f for f in (tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.selu)}
PAIRS = {
    "add": tf.add,
    "subtract": tf.subtract,
    "multiply": tf.multiply,
    "divide": tf.divide,
    "maximum": lambda a, b: tf.maximum(a, b) + 0,  # of 0 and -0 either may win, and adding 0 gives 0
    "minimum": lambda a, b: tf.minimum(a, b) + 0,
    "where": lambda a, b: tf.where(a >= b, a, 2 * b),
    "equal": lambda a, b: a + tf.cast(a == b, a.dtype),
    "distance": tf.math.squared_difference,
}


@dataclasses.dataclass
class Draw:
    """Makes the same choices each time that a seed's formula is run."""

    rng: np.random.Generator
    nudge: int = 0
    names: list[str] = dataclasses.field(default_factory=list)
    weights: list[tf.Tensor] = dataclasses.field(default_factory=list)
    tape: list[tf.GradientTape] = dataclasses.field(default_factory=list)
    exact: bool = True
    spreads: bool = False  # whether a NaN in a gradient may reach its neighbours

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def named(self, table: dict):
        self.names.append(self.one(*table))
        return table[self.names[-1]]

    def weight(self, *shape: int) -> tf.Tensor:
        self.weights.append(tf.constant(self.rng.normal(size=shape), tf.float32))
        for tape in self.tape:
            tape.watch(self.weights[-1])
        return self.weights[-1]

    def rounded(
        self, y: tf.Tensor, terms: tf.Tensor | None = None, through: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Marks a result that may round otherwise. That of a sum is as uncertain as its largest term.

        `through` is the input of a function whose slope is worked out from its output, as 1 - y**2 is.
        """
        self.exact = False
        if not self.nudge:
            return y
        noise = np.random.default_rng([abs(self.nudge), len(self.names)]).choice([-1, 1], y.shape)
        size = np.abs(finite(y.numpy())) + (0 if terms is None else largest(terms.numpy()))
        if through is not None:
            zero = tf.where(tf.math.is_finite(through), through - tf.stop_gradient(through), 0)
            y += NUDGE * np.sign(self.nudge).item() * zero
        return y + (np.sign(self.nudge) * NUDGE * noise * size).astype(np.float32)

    def tamed(self, x: tf.Tensor) -> tf.Tensor:
        """For operations whose plain kernels may drop a NaN, or whose fast ones spread it."""
        self.spreads = True
        return tf.clip_by_value(tf.where(tf.math.is_finite(x), x, 0), -1e6, 1e6)


def finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64)


def largest(values: np.ndarray) -> float:
    return np.abs(finite(values)).max()


# A step takes the latest value and the earlier ones. All are [N, H, W, C].


def exact(d, x, earlier):
    return d.named(EXACT)(x)


def rounded(d, x, earlier):
    function = d.named(ROUNDED)
    return d.rounded(function(x), through=x if function in (tf.tanh, tf.sigmoid) else None)


def activation(d, x, earlier):
    function, x = d.named(ACTIVATIONS), d.tamed(x)
    if function in (tf.nn.elu, tf.nn.selu):  # the plain ones take 1 from exp(x), and so round like a sum
        return d.rounded(function(x), tf.ones(1), through=x)
    return d.rounded(function(x))


def mish(d, x, earlier):
    e = d.rounded(tf.exp(x))
    return x * ((e * e + 2 * e) / (e * e + 2 * e + 2))


def pair(d, x, earlier):
    return d.named(PAIRS)(x, d.one(*(y for y in earlier if y.shape == x.shape)))


def broadcast(d, x, earlier):
    shape = [size if d.one(True, False) else 1 for size in x.shape][d.one(0, 0, 1, 3, 3, 4) :]
    return d.named(PAIRS)(*[x, d.weight(*shape)][:: d.one(1, -1)])


def reduce(d, x, axes):
    function = d.named({f.__name__: f for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)})
    if function in (tf.reduce_sum, tf.reduce_mean):
        return d.rounded(function(x, axes, keepdims=True), x)
    return function(d.tamed(x), axes, keepdims=True) + 0


def some_axes(d):
    return d.one([0, 1, 2], [1, 2], [3], [1, 2, 3], [0], [1], [2, 3], [0, 3], [0, 1, 2, 3])


def against_a_reduction(d, x, earlier):
    return d.named(PAIRS)(x, reduce(d, x, some_axes(d)))


def reduction(d, x, earlier):
    return reduce(d, x, d.one([1, 2], [3], [1], [2]))


def groups(d, x, earlier):
    count = d.one(*(k for k in (1, 2, 3, 4, 8) if x.shape[3] % k == 0))
    apart = tf.reshape(x, [*x.shape[:3], count, -1])
    return tf.reshape(d.named(PAIRS)(apart, reduce(d, apart, [1, 2, 4])), x.shape)


def has_a_winner(d, x, earlier):
    """Adds 1, if x has one value wherever it is used."""
    x, axes = d.tamed(x), some_axes(d)
    return x + tf.reduce_max(tf.cast(x == tf.reduce_max(x, axes, True), x.dtype), axes, True)


def pool(d, x, earlier):
    size, stride = min(d.one(2, 2, 3), *x.shape[1:3]), d.one(1, 2, 2, 3)
    x, padding = d.tamed(x), d.one("SAME", "VALID")
    if d.one(True, True, False):
        return tf.nn.max_pool2d(x, size, stride, padding)
    return d.rounded(tf.nn.avg_pool2d(x, size, stride, padding), x)


def convolution(d, x, earlier):
    x, size, stride = d.tamed(x), min(d.one(1, 2, 3, 3, 5), *x.shape[1:3]), d.one(1, 1, 2, 3)
    padding = d.one("SAME", "VALID", [[0, 0], *d.rng.integers(0, 3, (2, 2)).tolist(), [0, 0]])
    if d.one(True, True, False):
        y = tf.nn.conv2d(x, d.weight(size, size, x.shape[3], d.one(1, 5, 16, 24)) / size, stride, padding)
    else:
        y = tf.nn.depthwise_conv2d(x, d.weight(size, size, x.shape[3], 1), [1, stride, stride, 1], padding)
    return d.rounded(y, y)


def product(d, x, earlier):
    x, w = d.tamed(x), d.weight(x.shape[3], d.one(3, 8, 20))
    y = d.one(tf.matmul, lambda x, w: tf.tensordot(x, w, 1))(x, w)
    return d.rounded(y, y)


def movement(d, x, earlier):
    images, height, width, channels = x.shape
    return d.named(
        {
            "transpose": lambda: tf.transpose(x, d.one([0, 2, 1, 3], [0, 3, 2, 1])),
            "reverse": lambda: tf.reverse(x, [d.one(0, 1, 2, 3)]),
            "reshape": lambda: tf.reshape(
                tf.reshape(x, [d.one(images, 1), -1]), [images, width, height, channels]
            ),
            "slice": lambda: x[:, height // 2 :, :: d.one(1, 2, -1), ..., : d.one(None, 2)],
            "pad": lambda: tf.pad(
                x, [[0, 0], [1, 0], [0, 2], [d.one(0, 3), 0]], constant_values=d.one(0.0, 1.5)
            ),
            "concat": lambda: tf.concat([x, -x], d.one(0, 1, 3)),
            "split": lambda: tf.split(x, [channels // 2, -1], 3)[1],
            "tile": lambda: tf.tile(x[:, :1], [1, 3, 1, 1]),
            "cumsum": lambda: d.rounded(tf.cumsum(x, 1), x),
        }
    )()


def control_flow(d, x, earlier):
    x, taken = d.tamed(x), d.one(True, False)
    y = d.named(
        {
            "cond": lambda: tf.cond(tf.reduce_all(x < 1e9) == taken, lambda: 2 * x, lambda: x * x),
            "map_fn": lambda: tf.map_fn(lambda image: 0.5 * image * image, x),
            "scan": lambda: tf.scan(lambda total, image: 0.5 * total + image, x),
            "while": lambda: tf.while_loop(lambda k, y: k < 2, lambda k, y: (k + 1, 0.5 * y + x), (0, x))[1],
        }
    )()
    return d.rounded(tf.ensure_shape(y, x.shape), y)


STEPS: dict[Callable, int] = {  # and how often each is drawn
    exact: 8, rounded: 8, activation: 3, mish: 1, pair: 10, broadcast: 6, against_a_reduction: 7, groups: 2,
    reduction: 1, has_a_winner: 2, pool: 4, convolution: 5, product: 2, movement: 6, control_flow: 1,
}  # fmt: skip


def images(seed: int) -> tf.Tensor:
    d = Draw(np.random.default_rng([seed, 0]))
    shape = d.one(1, 2, 3, 6, 7), d.one(1, 4, 5, 8, 21), d.one(2, 4, 7, 8, 24), d.one(1, 3, 8, 16, 20, 48)
    x = d.rng.normal(size=shape)
    tied, mixed = np.round(x), x * 10.0 ** d.rng.integers(-4, 5, shape)
    return tf.constant(
        d.one(x, x, np.abs(x), tied, tied, 25 * x, 1e4 + x, 1e9 * x, 1e-6 * x, mixed), tf.float32
    )


def evaluate(seed: int, x: tf.Tensor, nudge: int = 0) -> tuple[list[tf.Tensor], Draw]:
    """The seed's formula at x, and then perhaps gradients."""
    d = Draw(np.random.default_rng([seed, 1]), nudge)
    order, odds = d.one(0, 1, 1, 1, 2), np.array(list(STEPS.values())) / sum(STEPS.values())
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            d.tape = [inner, outer][:order]
            for tape in d.tape:
                tape.watch(x)
            values = [x]
            for _ in range(d.one(1, 2, 3, 5, 8, 12)):
                step = list(STEPS)[d.rng.choice(len(STEPS), p=odds)]
                step = pair if step is control_flow and order == 2 else step  # TensorFlow often fails there
                d.names.append(step.__name__)
                values.append(step(d, values[-1], values))
        results, sources = [values[-1]], [x, *d.weights]
        for tape in d.tape:
            of = results[-1] if len(results) == 1 else results[1]
            upstream = tf.constant(d.rng.normal(size=of.shape), tf.float32)
            results += map(
                tf.convert_to_tensor, tape.gradient(of, sources, upstream, unconnected_gradients="zero")
            )
    return results, d


def disagreement(seed: int) -> tuple[str | None, bool]:
    """What is wrong with this seed's formula, if anything; and whether an error of 1% would have shown."""
    x = images(seed)
    runs = [evaluate(seed, x, nudge) for nudge in NUDGES]
    fast = tf.function(
        kernels.accelerate(lambda x: evaluate(seed, x)[0]), autograph=False
    ).get_concrete_function(x)(x)
    d, sharp = runs[0][1], True
    tame = all(np.isfinite(y).all() for results, _ in runs for y in results)
    for k, got in enumerate(y.numpy() for y in fast):
        plain = np.stack([results[k].numpy() for results, _ in runs])
        fault = f"seed {seed}, result {k} of {' '.join(d.names)} on {x.shape}:"
        if got.shape != plain.shape[1:]:
            return f"{fault} its shape is {got.shape}", True
        if d.exact and k == 0 and not np.array_equal(got, plain[0], equal_nan=True):
            return f"{fault} {np.sum(got != plain[0])} values are not the very same", True
        if k and d.spreads and not tame:
            continue
        if np.isfinite(got[np.isnan(plain).all(0)]).any():
            return f"{fault} a NaN is hidden", True
        settled = np.isfinite(plain).all(0)
        got, plain = got[settled].astype(np.float64), plain[:, settled].astype(np.float64)
        if settled.any():
            scale = max(largest(y.numpy()) for y in ([runs[0][0][0]] if k == 0 else runs[0][0][1:]))
            error, allowed = (
                np.abs(got - plain[0]).max(),
                TOLERANCE * scale + 2 * np.abs(plain - plain[0]).max(),
            )
            sharp &= allowed <= 0.01 * scale
            if not (
                error <= allowed + 1e-30 or allowed > scale > 0
            ):  # else the nudges leave no digit to compare
                return f"{fault} it is off by {error:.1e}, where {allowed:.1e} is allowed", True
    return None, sharp


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    flags = parser.parse_args()
    cache = tempfile.TemporaryDirectory()  # these loops would crowd out those that are worth keeping
    os.environ["CNN_RAW_KERNELS"] = cache.name
    failed = sharp = 0
    for done, seed in enumerate(range(flags.first, flags.first + flags.count), 1):
        fault, could_tell = disagreement(seed)
        failed, sharp = failed + bool(fault), sharp + could_tell
        if fault:
            print(fault, flush=True)
        if done % 100 == 0 or done == flags.count:
            print(f"{done} formulas: {failed} disagree. In {sharp}, an error of 1% would show", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

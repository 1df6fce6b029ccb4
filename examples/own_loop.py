"""A whole trainer in one file. cnn_raw only reads the data, and speeds up the step on a CPU.

python examples/own_loop.py --data cifar10 --epochs 5
"""

import time

from cnn_raw import startup

startup.tune(fast=True)  # thread settings, which must precede TensorFlow's first operation

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
from absl import app, flags, logging  # noqa: E402

from cnn_raw import data, kernels  # noqa: E402

DATA = flags.DEFINE_string("data", "cifar10", "a data name or a path")
EPOCHS = flags.DEFINE_integer("epochs", 5, "passes over the training images")
OUT = flags.DEFINE_string("out", "runs/own_loop", "where the checkpoint goes")


def forward(weights, x):
    *filters, hidden, hidden_bias, head, head_bias = weights
    for w in filters:
        x = tf.nn.relu(tf.nn.max_pool2d(tf.nn.conv2d(x, w, 1, "SAME"), 2, 2, "SAME"))
    x = tf.nn.relu(tf.reshape(x, [x.shape[0], -1]) @ hidden + hidden_bias)
    return x @ head + head_bias


def main(_):
    logging.set_verbosity(logging.WARNING)
    dataset, rng = data.load_dataset(DATA.value), np.random.default_rng(0)
    images, labels, classes = dataset.train.images, dataset.train.labels, len(dataset.class_names)
    low, high = float(images.min()), float(images.max())
    (height, width, channels), gpus = dataset.shape, tf.config.list_physical_devices("GPU")
    shapes = [(3, 3, channels, 32), (3, 3, 32, 64), (3, 3, 64, 128)]
    shapes += [(-(-height // 8) * -(-width // 8) * 128, 128), (128,), (128, classes), (classes,)]

    def normalize(pixels):
        return (tf.cast(pixels, tf.float32) - low) / (high - low)

    def step(pixels, labels):
        targets = tf.cast(labels[:, None] == tf.range(classes), tf.float32)  # one-hot
        with tf.GradientTape() as tape:
            log_p = tf.nn.log_softmax(forward(weights, normalize(pixels)))
            loss = -tf.reduce_mean(tf.reduce_sum(targets * log_p, -1))
        for w, v, g in zip(weights, velocities, tape.gradient(loss, weights), strict=True):
            w.assign_sub(0.02 * v.assign(0.9 * v + g))  # SGD with momentum
        return loss

    with tf.device("/GPU:0" if gpus else "/CPU:0"):
        starts = [rng.normal(0, np.sqrt(2 / np.prod(s[:-1])), s) * (len(s) > 1) for s in shapes]  # He's
        weights = [tf.Variable(start, dtype=tf.float32) for start in starts]
        velocities = [tf.Variable(tf.zeros_like(w)) for w in weights]
        checkpoint = tf.train.Checkpoint(weights=weights, velocities=velocities)
        compiled_step = tf.function(step if gpus else kernels.accelerate(step), autograph=False)
        for epoch in range(1, EPOCHS.value + 1):
            began, order = time.perf_counter(), rng.permutation(len(images))  # the shuffler
            batches = [order[start : start + 128] for start in range(0, len(order), 128)]
            loss = np.mean([compiled_step(images[rows], labels[rows]) for rows in batches])
            speed = len(images) / (time.perf_counter() - began)
            print(f"epoch {epoch}: loss {loss:.4f}, {speed:,.0f} images/s")
            path = checkpoint.write(f"{OUT.value}/checkpoint")

        restored = [tf.Variable(tf.zeros(shape)) for shape in shapes]
        tf.train.Checkpoint(weights=restored).read(path).expect_partial().assert_existing_objects_matched()
        test = dataset.test or dataset.val
        guesses = [np.argmax(forward(restored, normalize(block)), 1) for block in test.blocks()]
        print(f"test accuracy of the restored weights: {np.mean(np.concatenate(guesses) == test.labels):.2%}")


if __name__ == "__main__":
    app.run(main)

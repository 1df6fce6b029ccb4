"""A new optimizer: Lion (Chen and others, arXiv 2302.06675)."""

import tensorflow as tf

from cnn_raw import optim, preset


class Lion(optim.Optimizer):
    """The direction is the sign of a blend of the gradient g and its moving average m."""

    slots = ("m",)

    def __init__(self, beta1=0.9, beta2=0.99):
        self.beta1, self.beta2 = beta1, beta2

    def direction(self, g, t, m):
        direction = tf.sign(self.beta1 * m + (1 - self.beta1) * g)
        return direction, (self.beta2 * m + (1 - self.beta2) * g,)


# Every weight moves by the whole rate, so Lion takes a smaller rate and more decay than Adam.
RECIPE = preset("raw").replace(optimizer=Lion, learning_rate=3e-4, weight_decay=0.1)

"""A new augmentation and a loss for it: mixup (Zhang and others, arXiv 1710.09412)."""

import tensorflow as tf

from cnn_raw import nn, preset

ALPHA = 0.2


def mixup(x, targets, seed):
    """Blends each example with its neighbour in the shuffled batch, by a share from Beta(ALPHA, ALPHA)."""
    a, b = tf.unstack(tf.random.stateless_gamma([2, x.shape[0]], seed, ALPHA))
    share = a / (a + b)  # [N]

    def blend(values, share):
        return share * values + (1 - share) * tf.roll(values, 1, 0)

    return blend(x, share[:, None, None, None]), blend(targets, share[:, None])


def divergence(logits, targets):
    """KL(targets || softmax(logits)). Unlike cross-entropy, it is 0 for a perfect answer to a blend."""
    return nn.cross_entropy(logits, targets) + tf.reduce_sum(tf.math.xlogy(targets, targets), -1)


RECIPE = preset("raw").replace(augment=mixup, loss=divergence)

"""Gradual pruning by magnitude (Zhu and Gupta, arXiv 1710.01878), with a rewind to epoch 1.

What survives goes back to its early values and trains again (Frankle and others, arXiv 1903.01611).
"""

import numpy as np
import tensorflow as tf

from cnn_raw import preset
from cnn_raw.engine.step import train_step


class Pruning:
    def __init__(self, sparsity, rewind):
        self.sparsity, self.rewind = sparsity, rewind

    def build(self, learner):  # these variables are checkpointed with the weights
        assert not learner.average, "an average of the weights would not be sparse"
        self.pruned = [w for w in learner.weights if w.shape.rank > 1]
        self.masks = [tf.Variable(tf.ones_like(w), trainable=False) for w in self.pruned]
        self.early = [tf.Variable(w, trainable=False) for w in learner.weights]

    def __call__(self, learner, x, targets, rate, seed):
        loss, logits = train_step(learner, x, targets, rate, seed)
        for w, mask in zip(self.pruned, self.masks, strict=True):
            w.assign(w * mask)
        return loss, logits

    def after_epoch(self, learner, row):
        row["sparsity"] = np.mean(np.concatenate([np.ravel(w) == 0 for w in self.pruned]))
        epoch, last = row["epoch"], max(learner.recipe.epochs // 2, 1)  # pruning ends half way
        if epoch > last:
            return
        share = self.sparsity * (1 - (1 - epoch / last) ** 3)
        for w, mask in zip(self.pruned, self.masks, strict=True):
            mask.assign(tf.cast(tf.abs(w) > np.quantile(np.abs(w), share), w.dtype))
        for w, early in zip(learner.weights, self.early, strict=True):
            if epoch == 1:
                early.assign(w)
            if epoch == last and self.rewind:
                w.assign(early)


def make(sparsity=0.9, rewind=True):  # the best epoch could be an early, dense one
    return preset("raw").replace(step=Pruning(sparsity, rewind), select="last")

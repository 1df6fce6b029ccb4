"""Gradient accumulation: one update for every few batches, as if they were one large batch."""

import tensorflow as tf

from cnn_raw import preset


class Accumulation:
    """Batch norm still sees one batch at a time."""

    def __init__(self, batches):
        self.batches = batches

    def build(self, learner):  # these variables are checkpointed, so a run resumes between two updates
        self.sums = [tf.Variable(tf.zeros_like(w), trainable=False) for w in learner.weights]
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)

    def __call__(self, learner, x, targets, rate, seed):
        with tf.GradientTape() as tape:
            logits = learner.logits(x, seed)
            loss = learner.loss(logits, targets)
        for total, g in zip(self.sums, learner.gradients(tape, loss), strict=True):
            total.assign_add(g)

        def update():
            learner.update([total / self.batches for total in self.sums], rate)
            for total in self.sums:
                total.assign(tf.zeros_like(total))

        tf.cond(self.count.assign_add(1) % self.batches == 0, update, lambda: None)
        return loss, logits


def make(batches=4):
    return preset("raw").replace(step=Accumulation(batches), batch_size=32)

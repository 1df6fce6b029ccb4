"""Distillation from a stored run (Hinton, Vinyals and Dean, arXiv 1503.02531)."""

import tensorflow as tf

from cnn_raw import load_run, nn, preset


class Distillation:
    def __init__(self, path, temperature, share):
        self.path, self.temperature, self.share = path, temperature, share

    def build(self, learner):  # only training calls this, so the student opens without its teacher
        teacher = load_run(self.path, trust_code=True)
        if teacher.normalizer.state() != learner.normalize.state():
            raise ValueError(f"train the student with the data and --normalize of {self.path}")
        self.teacher = teacher.model  # a stored run's weights are never trained

    def __call__(self, learner, x, targets, rate, seed):
        soft = tf.nn.softmax(self.teacher(x, training=False) / self.temperature)
        with tf.GradientTape() as tape:
            logits = learner.logits(x, seed)
            imitation = tf.reduce_mean(nn.cross_entropy(logits / self.temperature, soft))
            loss = (1 - self.share) * learner.loss(logits, targets)
            loss += self.share * self.temperature**2 * imitation
        learner.update(learner.gradients(tape, loss), rate)
        agreement = tf.argmax(logits, -1) == tf.argmax(soft, -1)
        return loss, logits, {"imitation": imitation, "agreement": agreement}


def student(classes):
    blocks = [layer for n in (8, 16) for layer in (nn.Conv2D(n), nn.MaxPool(), nn.ReLU())]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Dense(classes))


def make(teacher="runs/teacher", temperature=4.0, share=0.9):
    return preset("raw").replace(model=student, step=Distillation(teacher, temperature, share))

"""PGD training (Madry and others, arXiv 1706.06083), which keeps the epoch of best robust accuracy."""

import tensorflow as tf

from cnn_raw import nn, preset


def make(radius=8.0, attack_steps=3):
    """`radius` is how far the attack may move a pixel, in levels of 0..255."""
    reach = radius / 255

    def attack(model, x, targets, start):
        """The point near x where the loss is highest, by projected steps along the gradient's sign."""
        low, high = tf.maximum(x - reach, 0), tf.minimum(x + reach, 1)
        worst = tf.clip_by_value(start, low, high)
        for _ in range(attack_steps):
            with tf.GradientTape() as tape:
                tape.watch(worst)
                losses = nn.cross_entropy(model(worst, training=False), targets)
            uphill = 2.5 * reach / attack_steps * tf.sign(tape.gradient(losses, worst))
            worst = tf.clip_by_value(worst + uphill, low, high)
        return worst

    def step(learner, x, targets, rate, seed):
        if learner.normalize.state() != {"name": "minmax", "low": 0, "high": 255}:
            raise ValueError("the attack takes x to be pixels / 255")
        noise = tf.random.stateless_uniform(x.shape, seed, -reach, reach, x.dtype)
        attacked = attack(learner.model, x, targets, x + noise)
        with tf.GradientTape() as tape:
            logits = learner.logits(attacked, seed)
            loss = learner.loss(logits, targets)
        learner.update(learner.gradients(tape, loss), rate)
        return loss, logits

    def metrics(model, x, targets):
        logits = model(attack(model, x, targets, x), training=False)
        return {"robust_accuracy": tf.argmax(logits, -1) == tf.argmax(targets, -1)}

    return preset("raw").replace(step=step, metrics=metrics, select="max:val_robust_accuracy")

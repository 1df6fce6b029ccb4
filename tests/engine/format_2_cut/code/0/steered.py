import tensorflow as tf

from cnn_raw import Recipe, nn


class Step:
    def build(self, learner):
        self.calls, self.scale = tf.Variable(0.0, trainable=False), 1.0

    def __call__(self, learner, x, targets, rate, seed):
        with tf.GradientTape() as tape:
            logits = learner.logits(x, seed)
            loss = learner.loss(logits, targets)
        learner.update(learner.gradients(tape, loss), self.scale * rate)
        return loss, logits, {"calls": self.calls.assign_add(1)}

    def after_epoch(self, learner, row):
        self.scale = row["scale"] = self.scale / 2


def metrics(model, x, targets):
    return {"brier": tf.reduce_sum((tf.nn.softmax(model(x, training=False)) - targets) ** 2, -1)}


def make(width=4):
    def net(classes):
        layers = nn.Conv2D(width), nn.BatchNorm(0.6), nn.ReLU(), nn.Dropout(0.2), nn.GlobalAvgPool()
        return nn.Sequential(*layers, nn.Dense(classes))

    recipe = Recipe(net, step=Step, metrics=metrics, select="min:val_brier", keep_every=1, average=0.8)
    return recipe.replace(val_fraction=0.25, batch_size=17, epochs=3, learning_rate=0.02, shift=0.2)

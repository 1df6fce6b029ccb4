"""Different optimizers and rates for different weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from cnn_raw.optim.optimizer import Optimizer


class Group(NamedTuple):
    """The weights that `select` accepts move by `optimizer`, at `rate` times the learning rate."""

    select: Callable[[tf.Variable], bool]
    optimizer: Optimizer
    rate: float = 1.0


class Groups(Optimizer):
    """Gives each weight to the first group that selects it."""

    def __init__(self, *groups: Group) -> None:
        self.selectors = [group.select for group in groups]
        self.optimizers = [group.optimizer for group in groups]
        self.rates = [group.rate for group in groups]

    def build(self, weights: Sequence[tf.Variable]) -> None:
        owners = [next((k for k, select in enumerate(self.selectors) if select(w)), None) for w in weights]
        if None in owners:
            w = weights[owners.index(None)]
            raise ValueError(f"no Group selects the weight {w.name} of shape {w.shape}: add one that does")
        self.members = [[i for i, owner in enumerate(owners) if owner == k] for k in range(len(self.rates))]
        for optimizer, members in zip(self.optimizers, self.members, strict=True):
            optimizer.build([weights[i] for i in members])

    def apply(
        self, gradients: Sequence[tf.Tensor | None], weights: Sequence[tf.Variable], learning_rate: tf.Tensor
    ) -> None:
        for optimizer, rate, members in zip(self.optimizers, self.rates, self.members, strict=True):
            chosen = [weights[i] for i in members]
            optimizer.apply([gradients[i] for i in members], chosen, rate * learning_rate)

"""Optimizers, rate schedules, gradient clipping and weight averaging."""

from cnn_raw.optim.averaging import WeightAverage
from cnn_raw.optim.muon import Muon
from cnn_raw.optim.optimizer import SGD, Adam, Group, Groups, Optimizer, Update, clip_by_norm
from cnn_raw.optim.schedules import Schedule, constant, cosine, inverse_time, linear, step_decay, warm_up

__all__ = [
    "SGD", "Adam", "Group", "Groups", "Muon", "Optimizer", "Schedule", "Update", "WeightAverage",
    "clip_by_norm", "constant", "cosine", "inverse_time", "linear", "step_decay", "warm_up",
]  # fmt: skip

"""Layers, losses and initializers, as plain formulas. Images are NHWC and filters HWIO."""

from cnn_raw.nn.activations import GELU, LeakyReLU, ReLU, SiLU
from cnn_raw.nn.batch_norm import BatchNorm, batch_mean
from cnn_raw.nn.dropout import Dropout
from cnn_raw.nn.initializers import glorot_uniform, he_normal, identity, truncated_normal
from cnn_raw.nn.layer import Layer, Residual, Sequential, named_layers
from cnn_raw.nn.linear import Conv2D, Dense, Flatten, Scale
from cnn_raw.nn.losses import cross_entropy, l2_penalty, smooth_labels
from cnn_raw.nn.noise import Seed, child_seed, random_bits
from cnn_raw.nn.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from cnn_raw.nn.whitening import PatchWhitening

__all__ = [
    "GELU", "AvgPool", "BatchNorm", "Conv2D", "Dense", "Dropout", "Flatten", "GlobalAvgPool",
    "GlobalMaxPool", "Layer", "LeakyReLU", "MaxPool", "PatchWhitening", "ReLU", "Residual", "Scale", "Seed",
    "Sequential", "SiLU", "batch_mean", "child_seed", "cross_entropy", "glorot_uniform", "he_normal",
    "identity", "l2_penalty", "named_layers", "random_bits", "smooth_labels", "truncated_normal",
]  # fmt: skip

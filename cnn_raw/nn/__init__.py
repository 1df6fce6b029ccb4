"""Layers, losses and initializers, as plain formulas. Images are NHWC and filters HWIO."""

from cnn_raw.nn.activations import GELU, LeakyReLU, ReLU, SiLU
from cnn_raw.nn.dropout import Dropout, StochasticDepth
from cnn_raw.nn.initializers import constant, glorot_uniform, he_normal, identity, truncated_normal
from cnn_raw.nn.layer import Frozen, Layer, Residual, Sequential, named_layers
from cnn_raw.nn.linear import Conv2D, Dense, DepthwiseConv2D, Flatten, LayerScale, Scale
from cnn_raw.nn.losses import cross_entropy, l2_penalty, smooth_labels
from cnn_raw.nn.noise import Seed, child_seed, random_bits
from cnn_raw.nn.normalization import BatchNorm, GroupNorm, LayerNorm, PatchWhitening, batch_mean
from cnn_raw.nn.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool

__all__ = [
    "GELU", "AvgPool", "BatchNorm", "Conv2D", "Dense", "DepthwiseConv2D", "Dropout", "Flatten", "Frozen",
    "GlobalAvgPool", "GlobalMaxPool", "GroupNorm", "Layer", "LayerNorm", "LayerScale", "LeakyReLU", "MaxPool",
    "PatchWhitening", "ReLU", "Residual", "Scale", "Seed", "Sequential", "SiLU", "StochasticDepth",
    "batch_mean", "child_seed", "constant", "cross_entropy", "glorot_uniform", "he_normal", "identity",
    "l2_penalty", "named_layers", "random_bits", "smooth_labels", "truncated_normal",
]  # fmt: skip

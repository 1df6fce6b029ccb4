"""Networks with published weights, built from plain layers. docs/pretrained.md credits the weights."""

from cnn_raw.pretrained.network import Network, load, recording

__all__ = ["Network", "load", "recording"]

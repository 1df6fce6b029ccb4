"""Convolutional networks in low-level TensorFlow, with the math written out."""

__version__ = "0.1.0"

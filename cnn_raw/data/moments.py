"""Statistics of a split's pixels, gathered block by block so that memory does not grow with the data."""

import math

import numpy as np

from cnn_raw.data.dataset import Split


def pixel_range(split: Split) -> tuple[float, float]:
    """The lowest and the highest pixel."""
    low, high = 255.0, 0.0
    for block in split.blocks():
        low, high = min(low, float(block.min())), max(high, float(block.max()))
        if (low, high) == (0, 255):
            break
    return low, high


def channel_moments(split: Split) -> tuple[list[float], list[float]]:
    """Each channel's mean and standard deviation, over at most 10,000 evenly spaced images."""
    split = split.spread(10_000)
    sums = np.zeros((2, *split.shape))
    for block in split.blocks():
        sums[0] += block.sum(0, np.uint32)
        sums[1] += np.square(block, dtype=np.uint16).sum(0, np.uint32)
    mean, mean_square = sums.mean((1, 2)) / len(split)
    return mean.tolist(), np.sqrt(np.maximum(mean_square - mean**2, 0)).tolist()


def pixel_covariance(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """The mean [D] and covariance [D, D] of flat images over 255, from at most 50,000 evenly spaced ones."""
    split, size = split.spread(50_000), math.prod(split.shape)
    mean = np.sum([block.sum(0) for block in split.blocks()], 0).reshape(size) / (255 * len(split))
    covariance = np.zeros((size, size))
    for block in split.blocks():
        x = (block.reshape(-1, size) / 255 - mean).astype(np.float32)
        covariance += x.T @ x
    return mean, covariance / len(split)

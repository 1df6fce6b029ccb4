"""Augmentation of a batch of pixels [N, H, W, C], inside the training step's graph.

Every draw is a function of the seed. Moving an image is a choice of the row and column that each
output pixel is read from, so a shift and a crop together cost one look-up.
"""

import math
from dataclasses import dataclass

import tensorflow as tf

from cnn_raw.errors import UserError


@dataclass(frozen=True)
class Augmentation:
    shift: float = 0.0  # up to this share of the side, in whole pixels; the edge fills the gap
    pad: int = 0  # a random crop of the image padded by this many reflected pixels
    flip: str = "none"  # left to right: "none", "random" or "alternating"
    vertical_flip: bool = False
    rotation: float = 0.0  # up to this many degrees either way
    cutout: float = 0.0  # the side of a square to blank, as a share of the image's side
    jitter: float = 0.0  # brightness and contrast are each scaled by up to 1 +- this

    def __post_init__(self) -> None:
        if self.flip not in ("none", "random", "alternating"):
            raise UserError(f"there is no flip {self.flip!r}; choose from none, random, alternating")

    def __call__(self, pixels: tf.Tensor, rows: tf.Tensor, epoch: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Pixels in 0..255 -> float32 pixels in 0..255. `rows` [N] are the examples' places in the data."""
        pixels = tf.convert_to_tensor(pixels)
        _, height, width, _ = pixels.shape
        u = tf.unstack(tf.random.stateless_uniform([11, tf.shape(pixels)[0]], seed, -1, 1))  # each [N]
        if self.flip != "none":
            pixels = flip(pixels, alternate(rows, epoch) if self.flip == "alternating" else u[0] < 0, axis=2)
        if self.vertical_flip:
            pixels = flip(pixels, u[1] < 0, axis=1)
        if self.shift or self.pad:
            i, j = self.sources(height, u[2], u[3]), self.sources(width, u[4], u[5])
            pixels = look_up(pixels, i[:, :, None], j[:, None, :])
        x = tf.cast(pixels, tf.float32)
        if self.rotation:
            x = rotate(x, u[6] * math.radians(self.rotation))
        if self.jitter:
            x = jitter(x, 1 + self.jitter * u[7], 1 + self.jitter * u[8])
        if self.cutout:
            x = cut_out(x, self.cutout, (u[9] + 1) / 2, (u[10] + 1) / 2)
        return x

    def sources(self, side: int, shift: tf.Tensor, crop: tf.Tensor) -> tf.Tensor:
        """Along one axis, where each output pixel is read: int32 [N, side]. `shift`, `crop` are in -1..1."""
        last = side - 1
        k = tf.range(side) + whole(crop * (self.pad + 0.5))
        k = last - tf.abs(last - tf.abs(k))  # reflects at both ends
        return tf.clip_by_value(k + whole(shift * (self.shift * side)), 0, last)


def flip(x: tf.Tensor, chosen: tf.Tensor, axis: int) -> tf.Tensor:
    """Reverses the chosen images along `axis`. Picking whole images is much cheaper than tf.where."""
    count = tf.shape(x)[0]
    y = tf.gather(
        tf.concat([x, tf.reverse(x, [axis])], 0), tf.range(count) + count * tf.cast(chosen, tf.int32)
    )
    return tf.ensure_shape(y, x.shape)


def whole(offset: tf.Tensor) -> tf.Tensor:
    """The nearest integer. [N] -> [N, 1]."""
    return tf.cast(tf.floor(offset + 0.5), tf.int32)[:, None]


def alternate(rows: tf.Tensor, epoch: tf.Tensor) -> tf.Tensor:
    """True for a fixed, scattered half of the examples in even epochs, and the other half in odd ones.

    Any two epochs in a row then show every image both ways (Keller Jordan, arXiv 2404.00498).
    """
    half = tf.cast(rows, tf.int64) * 2654435761 // 2**31  # Knuth's multiplicative hash
    return (half + tf.cast(epoch, tf.int64)) % 2 == 1


def look_up(x: tf.Tensor, i: tf.Tensor, j: tf.Tensor) -> tf.Tensor:
    """y[n,a,b] = x[n, i[n,a,b], j[n,a,b]], where i and j broadcast to [N, H, W]."""
    _, height, width, channels = x.shape
    n = tf.range(tf.shape(x)[0])[:, None, None]
    y = tf.gather(tf.reshape(x, [-1, channels]), (n * height + i) * width + j)
    return tf.ensure_shape(y, x.shape)


@tf.function(jit_compile=True, autograph=False)  # fused, the four look-ups are ten times as fast
def rotate(x: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    """Turns image n anticlockwise about its centre by angle[n] radians: bilinear, with edge fill."""
    _, height, width, _ = x.shape
    cos, sin = tf.cos(angle)[:, None, None], tf.sin(angle)[:, None, None]
    a = tf.range(height, dtype=x.dtype)[:, None] - (height - 1) / 2
    b = tf.range(width, dtype=x.dtype) - (width - 1) / 2
    i = tf.clip_by_value(cos * a + sin * b + (height - 1) / 2, 0, height - 1)
    j = tf.clip_by_value(cos * b - sin * a + (width - 1) / 2, 0, width - 1)

    def neighbours(k: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        share = (k - tf.floor(k))[..., None]
        return [(tf.cast(tf.floor(k), tf.int32), 1 - share), (tf.cast(tf.math.ceil(k), tf.int32), share)]

    return tf.add_n([u * v * look_up(x, p, q) for p, u in neighbours(i) for q, v in neighbours(j)])


def jitter(x: tf.Tensor, brightness: tf.Tensor, contrast: tf.Tensor) -> tf.Tensor:
    """y = brightness[n] * (mean + contrast[n] * (x - mean)), with each image's mean, kept within 0..255."""
    gain = (brightness * contrast)[:, None, None, None]
    mean = tf.reduce_mean(x, (1, 2, 3), keepdims=True)
    return tf.clip_by_value(gain * x + (brightness[:, None, None, None] - gain) * mean, 0, 255)


def cut_out(x: tf.Tensor, share: float, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    """Fills a square inside each image with the image's mean. `top` and `left`, in 0..1, place it."""

    def inside(side: int, place: tf.Tensor) -> tf.Tensor:
        size = round(share * side)
        k = tf.range(side) - tf.cast(place * (side - size + 1), tf.int32)[:, None]
        return tf.cast((k >= 0) & (k < size), x.dtype)  # [N, side]

    _, height, width, channels = x.shape
    lines = tf.reshape(x, [-1, height, width * channels])  # broadcasting over three channels is slow
    square = inside(height, top)[:, :, None] * tf.repeat(inside(width, left), channels, 1)[:, None]
    y = lines + square * (tf.reduce_mean(lines, (1, 2), keepdims=True) - lines)
    return tf.ensure_shape(tf.reshape(y, tf.shape(x)), x.shape)


def resize(pixels: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Bilinear resizing to float32 [N, *size, C], for training at a lower resolution."""
    if tuple(pixels.shape[1:3]) == tuple(size):
        return tf.cast(pixels, tf.float32)
    return tf.image.resize(pixels, size)


def views(pixels: tf.Tensor, mirror: bool) -> list[tf.Tensor]:
    """For test-time augmentation: the batch, the batch moved one pixel each way diagonally, and mirrors."""
    padded = tf.pad(pixels, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
    moved = [tf.convert_to_tensor(pixels), padded[:, :-2, :-2], padded[:, 2:, 2:]]
    return moved + [tf.reverse(view, [2]) for view in moved if mirror]

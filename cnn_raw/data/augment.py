"""Augmentation of a batch of pixels [N, H, W, C], inside the training step's graph.

Every draw is a function of the seed. Moving an image is a choice of the row and column that each
output pixel is read from, so shifts, crops and flips together cost one look-up.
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
        if self.shift or self.pad or self.flip != "none" or self.vertical_flip:
            mirror = alternate(rows, epoch) if self.flip == "alternating" else u[0] < 0
            i = self.sources(height, u[1] < 0 if self.vertical_flip else None, u[2], u[3])
            j = self.sources(width, mirror if self.flip != "none" else None, u[4], u[5])
            pixels = look_up(pixels, i[:, :, None], j[:, None, :])
        x = tf.cast(pixels, tf.float32)
        if self.rotation:
            x = rotate(x, u[6] * math.radians(self.rotation))
        if self.jitter:
            x = jitter(x, 1 + self.jitter * u[7], 1 + self.jitter * u[8])
        if self.cutout:
            x = cut_out(x, self.cutout, (u[9] + 1) / 2, (u[10] + 1) / 2)
        return x

    def sources(self, side: int, flip: tf.Tensor | None, shift: tf.Tensor, crop: tf.Tensor) -> tf.Tensor:
        """Along one axis, where each output pixel is read: int32 [N, side]. `shift`, `crop` are in -1..1."""
        k, last = tf.range(side)[None] + tf.zeros_like(shift, tf.int32)[:, None], side - 1
        if flip is not None:
            k = tf.where(flip[:, None], last - k, k)
        if self.pad:
            k = last - tf.abs(last - tf.abs(k + whole(crop * (self.pad + 0.5))))  # reflects at both ends
        return tf.clip_by_value(k + whole(shift * (self.shift * side)), 0, last)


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
        return (k >= 0) & (k < size)  # [N, side]

    square = inside(x.shape[1], top)[:, :, None, None] & inside(x.shape[2], left)[:, None, :, None]
    return tf.where(square, tf.reduce_mean(x, (1, 2, 3), keepdims=True), x)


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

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
    """The recipe's random changes to a batch. Call it with (pixels, rows, epoch, seed)."""

    shift: float = 0.0  # up to this share of the side, in whole pixels; the edge fills the gap
    pad: int = 0  # a random crop of the image padded by this many reflected pixels
    flip: str = "none"  # left to right: "none", "random" or "alternating"
    vertical_flip: bool = False
    rotation: float = 0.0  # up to this many degrees either way
    cutout: float = 0.0  # the side of a square to blank, as a share of the image's side
    jitter: float = 0.0  # brightness and contrast are each scaled by up to 1 +- this
    crop: float = 0.0  # a random part of at least this share of the area, enlarged to the whole; 0 takes none

    def __post_init__(self) -> None:
        if self.flip not in ("none", "random", "alternating"):
            raise UserError(f"there is no flip {self.flip!r}; choose from none, random, alternating")

    def __call__(self, pixels: tf.Tensor, rows: tf.Tensor, epoch: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Pixels in 0..255 -> float32 pixels in 0..255. `rows` [N] are the examples' places in the data."""
        pixels = tf.convert_to_tensor(pixels)
        _, height, width, _ = pixels.shape
        u = tf.unstack(uniform([15, tf.shape(pixels)[0]], seed))  # each [N]
        if self.flip != "none":
            pixels = flip(pixels, alternate(rows, epoch) if self.flip == "alternating" else u[0] < 0, axis=2)
        if self.vertical_flip:
            pixels = flip(pixels, u[1] < 0, axis=1)
        x = tf.cast(pixels, tf.float32)  # a GPU cannot look up uint8
        if self.shift or self.pad:
            i, j = self.sources(height, u[2], u[3]), self.sources(width, u[4], u[5])
            x = look_up(x, i[:, :, None], j[:, None, :])
        if self.crop:
            x = enlarge(x, *self.part(u[11], u[12]), (u[13] + 1) / 2, (u[14] + 1) / 2)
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

    def part(self, size: tf.Tensor, shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A random resized crop's height and width, as shares of the image's. `size`, `shape` are in -1..1.

        The area is uniform, and the stretch log-uniform in 3/4..4/3 (Szegedy and others, 2015), or in as
        much of that range as fits.
        """
        area = self.crop + (1 - self.crop) * (size + 1) / 2
        stretch = tf.minimum(4 / 3, 1 / area) ** shape
        return tf.sqrt(area / stretch), tf.sqrt(area * stretch)


def uniform(shape: list, seed: tf.Tensor) -> tf.Tensor:
    """Floats in -1..1, from 23 random bits each. XLA would draw other floats, but draws the same bits."""
    bits = tf.random.stateless_uniform(shape, seed, None, None, tf.uint32)
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) / 2**22 - 1


def flip(x: tf.Tensor, chosen: tf.Tensor, axis: int) -> tf.Tensor:
    """Reverses the chosen images along `axis`. The old `where` picks whole images, which is much cheaper."""
    lines = tf.reshape(x, [-1, x.shape[axis], math.prod(x.shape[axis + 1 :])])  # three axes reverse faster
    return tf.compat.v1.where(chosen, tf.reshape(tf.reverse(lines, [1]), tf.shape(x)), x)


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
    i, j = tf.cast(i, tf.int64), tf.cast(j, tf.int64)  # a GPU leaves int32 arithmetic to the host
    n = tf.range(tf.shape(x, tf.int64)[0])[:, None, None]
    y = tf.gather(tf.reshape(x, [-1, channels]), (n * height + i) * width + j)
    return tf.ensure_shape(y, x.shape)


def interpolate(x: tf.Tensor, i: tf.Tensor, j: tf.Tensor) -> tf.Tensor:
    """`look_up` between the pixels: bilinear, with edge fill."""

    def neighbours(k: tf.Tensor, side: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
        k = tf.clip_by_value(k, 0, side - 1)
        share = (k - tf.floor(k))[..., None]
        return [(tf.floor(k), 1 - share), (tf.math.ceil(k), share)]

    rows, columns = neighbours(i, x.shape[1]), neighbours(j, x.shape[2])
    return tf.add_n([u * v * look_up(x, p, q) for p, u in rows for q, v in columns])


@tf.function(jit_compile=True, autograph=False)  # fused, the four look-ups are ten times as fast
def rotate(x: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    """Turns image n anticlockwise about its centre by angle[n] radians."""
    _, height, width, _ = x.shape
    cos, sin = tf.cos(angle)[:, None, None], tf.sin(angle)[:, None, None]
    a = tf.range(height, dtype=x.dtype)[:, None] - (height - 1) / 2
    b = tf.range(width, dtype=x.dtype) - (width - 1) / 2
    return interpolate(x, cos * a + sin * b + (height - 1) / 2, cos * b - sin * a + (width - 1) / 2)


@tf.function(jit_compile=True, autograph=False)
def enlarge(x: tf.Tensor, high: tf.Tensor, wide: tf.Tensor, top: tf.Tensor, left: tf.Tensor) -> tf.Tensor:
    """Enlarges a part, high[n] by wide[n] of the sides, to the whole. `top`, `left` in 0..1 place it."""

    def sources(side: int, share: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        centres = tf.range(side, dtype=x.dtype) + 0.5
        return (place * (1 - share) * side)[:, None] + share[:, None] * centres - 0.5  # [N, side]

    return interpolate(
        x, sources(x.shape[1], high, top)[:, :, None], sources(x.shape[2], wide, left)[:, None]
    )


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

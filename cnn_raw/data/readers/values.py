"""From a user's numbers to 8-bit pixels."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from cnn_raw.data.dataset import Range, Shape
from cnn_raw.data.readers.reading import Reading
from cnn_raw.errors import UserError

UNIT, BYTES, WORDS = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)


def extremes(image: np.ndarray) -> list[float]:
    """The least and greatest value, the same without the outermost few, and whether any is a fraction."""
    values = np.sort(image[(np.abs(image) < 1e30) & (image != -9999)])  # maps mark a gap with such values
    if not values.size:
        return []
    few = min(3 + values.size // 10_000, (values.size - 1) // 2)
    return [*map(float, values[[0, -1, few, -1 - few]]), values.dtype.kind == "f" and (values % 1).any()]


def fit_range(images: Iterable[list[float]]) -> Range:
    """One range that holds every image but for stray values, from the `extremes` of each."""
    ends = np.array([image for image in images if image] or [[0] * 5], float)
    varied = ends[ends[:, 2] < ends[:, 3]]  # a blank frame is one value, and may be a stray one
    core = varied if len(varied) > len(ends) / 2 else ends
    low, high = core[:, 2].min(), core[:, 3].max()
    margin = (high - low) / 10 or np.inf
    kept = ends[:, :4][(ends[:, :4] >= low - margin) & (ends[:, :4] <= high + margin)]
    low, high = float(kept.min()), float(kept.max())
    # A usual range stays, unless the values would fill only a few of its levels.
    for usual, least_spread in ((UNIT, 1 / 16), (BYTES, 16 if ends[:, 4].any() else 0), (WORDS, 2**14)):
        if low >= 0 and high <= usual[1]:
            return usual if low == high or high - low >= least_spread else (low, high)
    return (low, high) if low < high else (low - abs(low), high + abs(high))


def keep_range(pixel_range: Range, reading: Reading) -> None:
    """Makes it the range of the other splits, and of the run."""
    reading.pixel_range = reading.found.pixel_range = pixel_range
    reading.note(f"pixels in {pixel_range[0]:g}..{pixel_range[1]:g} were scaled to 0..255")


def scaled(values: np.ndarray, pixel_range: Range) -> np.ndarray:
    """Whole numbers, not yet clipped to 0..255."""
    low, high = pixel_range
    if pixel_range == BYTES and values.dtype.kind in "iu":
        return values
    with np.errstate(all="ignore"):
        return np.rint((values - np.float64(low) if low else values).astype("f4") * (255 / (high - low)))


class ToPixels:
    """Makes uint8 of the numbers in an array or a CSV. `blocks` gives them all, a row an image."""

    def __init__(self, blocks: Callable[[], Iterable[np.ndarray]], reading: Reading, training: bool) -> None:
        usual, block = BYTES, np.zeros((1, 1))
        for block in blocks():  # up to the first evidence. The majority decides, and not one stray value
            fractions = np.count_nonzero((block > 0) & (block < 1)) if block.dtype.kind == "f" else 0
            usual = UNIT if fractions > np.count_nonzero(block > 16) or not np.any(block > 1) else BYTES
            if fractions or np.any(block > 1):
                break
        rows = block.reshape(len(block), -1)
        unusual = np.mean(((rows < 0) | (rows > usual[1])).any(1)) > 0.5 or 0 < rows.max() < 1 / 16
        if training and reading.for_training and not reading.legacy and (unusual or block.dtype.char in "hH"):
            keep_range(fit_range(extremes(image) for block in blocks() for image in block), reading)
        fitted = None if block.dtype == np.uint8 else reading.pixel_range
        self.range, self.clips = fitted or usual, bool(fitted)
        if not fitted and usual == UNIT:
            reading.note("pixels in 0..1 were scaled to 0..255")

    def __call__(self, values: np.ndarray, place: Callable[..., str]) -> np.ndarray:
        """`place(*index)` words where a bad value is."""
        pixels = scaled(values, self.range)
        pixels = pixels.clip(0, 255) if self.clips else pixels
        if not 0 <= pixels.min() <= pixels.max() <= 255:  # NaN fails too
            index = tuple(np.argwhere(~((pixels >= 0) & (pixels <= 255)))[0].tolist())
            raise UserError(
                f"{place(*index)} is {values[index]:g}, outside {self.range[0]:g}..{self.range[1]:g}; "
                f"correct it, or give all images on one scale"
            )
        return pixels.astype(np.uint8, copy=False)


def flat_shape(count: int, reading: Reading) -> Shape | None:
    """The image of `count` values: of the size asked for, or else square; grey or colour."""
    for channels in (1, 3):
        if reading.size and math.prod(reading.size) * channels == count:
            return (*reading.size, channels)
    for channels in (1, 3):
        side = math.isqrt(max(count, 0) // channels)
        if side > 1 and side * side * channels == count:
            return side, side, channels
    return None


class Unflatten:
    """[n, H * W * C] -> [n, H, W, C]. Colour comes pixel by pixel, or plane by plane as in CIFAR.

    The wrong reading tears a picture apart, so the first rows show which it is.
    """

    def __init__(self, shape: Shape, reading: Reading) -> None:
        self.shape, self.reading = shape, reading
        self.planar = {"planes": True, "pixels": False}.get(reading.layout or "") if shape[2] > 1 else False

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        by_pixel = flat.reshape(-1, *self.shape)
        by_plane = flat.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        if self.planar is None:
            self.planar = roughness(by_plane) < 0.9 * roughness(by_pixel)
            order, other = ("plane by plane", "pixels") if self.planar else ("pixel by pixel", "planes")
            self.reading.note(
                f"flat rows were read as {height}x{width} colour images, {order}; "
                f"--layout {other} takes the other order"
            )
        return by_plane if self.planar else by_pixel


def roughness(images: np.ndarray) -> int:
    return int(sum(np.abs(np.diff(images.astype(np.int16), axis=axis)).sum() for axis in (1, 2)))

"""From a user's numbers to pixels and class names. The CSV and array readers share these rules."""

import math
import re
from collections.abc import Callable, Iterable

import numpy as np

from cnn_raw.data.dataset import Shape
from cnn_raw.data.labels import NUMBER
from cnn_raw.data.reading import Reading
from cnn_raw.errors import UserError

SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


def pixel_scale(blocks: Iterable[np.ndarray], reading: Reading) -> int:
    """255 for pixels in 0..1, and 1 for pixels in 0..255. It reads no further than the first evidence.

    The majority decides, so that one stray value is reported and does not turn the rest black.
    """
    for block in blocks:
        fractions = np.count_nonzero((block > 0) & (block < 1)) if block.dtype.kind == "f" else 0
        if fractions and fractions > np.count_nonzero(block > 16):
            break
        if np.any(block > 1):
            return 1
    reading.note("pixels in 0..1 were scaled to 0..255")
    return 255


def as_pixels(values: np.ndarray, scale: int, place: Callable[..., str]) -> np.ndarray:
    """uint8 of the same shape. `place(*index)` words where a bad value is."""
    with np.errstate(all="ignore"):
        scaled = values if scale == 1 and values.dtype.kind in "iu" else np.rint(values.astype("f4") * scale)
    if not 0 <= scaled.min() <= scaled.max() <= 255:  # NaN fails too
        index = tuple(np.argwhere(~((scaled >= 0) & (scaled <= 255)))[0].tolist())
        raise UserError(
            f"{place(*index)} is {values[index]:g}, outside 0..{255 // scale}; "
            f"give every pixel in 0..255, or every pixel in 0..1"
        )
    return scaled.astype(np.uint8, copy=False)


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
        self.planar: bool | None = None if shape[2] > 1 else False

    def __call__(self, flat: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        by_pixel = flat.reshape(-1, *self.shape)
        by_plane = flat.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        if self.planar is None:
            self.planar = roughness(by_plane) < 0.9 * roughness(by_pixel)
            order = "plane by plane" if self.planar else "pixel by pixel"
            self.reading.note(f"flat rows were read as {height}x{width} colour images, {order}")
        return by_plane if self.planar else by_pixel


def roughness(images: np.ndarray) -> int:
    return int(sum(np.abs(np.diff(images.astype(np.int16), axis=axis)).sum() for axis in (1, 2)))


def class_name(label: str) -> str:
    """The labels 3, 03 and 3.0 all name the class "3". Raises ValueError for what is no class."""
    label = label.strip()
    if label.lower() in ("", "nan", "n/a", "null", "inf", "-inf") or SPREADSHEET_ERROR.fullmatch(label):
        raise ValueError("the label is missing")
    if len(label) > 255:
        raise ValueError("the label is longer than 255 characters")
    if label.isdecimal():
        return str(int(label))
    if not NUMBER.fullmatch(label):
        return label
    if not float(label).is_integer():
        raise ValueError(f"the label {label} is neither a whole number nor a name")
    return str(int(float(label)))

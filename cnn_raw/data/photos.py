"""Decodes an image file to the picture that a viewer shows, and brings it to a network's shape."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from cnn_raw.data.dataset import Shape
from cnn_raw.data.limits import MAX_PHOTO_PIXELS, require_at_most
from cnn_raw.errors import UserError
from cnn_raw.startup import cores

T = TypeVar("T")

# Not all of Pillow's: some of its other decoders start a program, or take any bytes for a picture.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "PPM", "AVIF")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".gif",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)
MODES = {1: "L", 3: "RGB"}


def open_photo(path: str) -> Image.Image:
    """Reads the header alone. The format is judged by content, not by name."""
    Image.init()
    return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])


def is_photo(path: str) -> bool:
    """By its name, so that a broken photo is reported; or else by its content."""
    return path.lower().endswith(SUFFIXES) or not isinstance(attempt(header, path), Exception)


def header(path: str) -> tuple[int, int, int]:
    """Height, width and channels, upright."""
    with open_photo(path) as image:
        turned = "exif" in image.info and image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
        width, height = image.size[::-1] if turned else image.size
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode(path: str, side: int) -> Image.Image:
    """Upright, 8-bit and opaque. A large JPEG is decoded at a fraction of its size, of `side` or more."""
    with open_photo(path) as file:
        require_at_most(file.width * file.height, MAX_PHOTO_PIXELS, "pixels", "save it smaller")
        file.draft(None, (side, side))
        file.load()
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        grey = np.rint(values.clip(0, white) * (255 / white))
        image = Image.fromarray(
            np.where(values == image.info.get("transparency"), 255, grey).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        for paper in ("white", "black"):  # white ink would vanish on white paper
            flat = Image.alpha_composite(Image.new("RGBA", image.size, paper), image)
            if flat.convert("L").getextrema() != (255, 255):
                return flat.convert("RGB")
        return Image.new("L", image.size, "white")
    return image


def fit(image: Image.Image, shape: Shape, crop: bool = False) -> np.ndarray:
    """uint8 [H, W, C], antialiased: the whole picture stretched or, with `crop`, its centre in proportion."""
    height, width, channels = shape
    resize = ImageOps.fit if crop else Image.Image.resize
    resized = resize(image.convert(MODES[channels]), (width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized).reshape(shape)


def read_photo(path: str, shape: Shape, crop: bool = False) -> np.ndarray:
    if shape[2] not in MODES:
        raise UserError(f"a photo has 1 or 3 channels and {shape[2]} are needed; give the images as .npz")
    return fit(decode(path, 2 * max(shape[:2])), shape, crop)


def conform(images: np.ndarray, shape: Shape, crop: bool = False) -> np.ndarray:
    """Brings uint8 [N, H, W, C] to `shape`, as if each were a photo."""
    if images.shape[1:] == shape:
        return images
    if images.shape[3] == shape[2]:
        planes = [
            [fit(Image.fromarray(p), (*shape[:2], 1), crop) for p in x.transpose(2, 0, 1)] for x in images
        ]
        return np.stack([np.concatenate(image, 2) for image in planes])
    if {images.shape[3], shape[2]} != set(MODES):
        raise UserError(
            f"the images have {images.shape[3]} channels and the run needs {shape[2]}; convert them"
        )
    return np.stack([fit(Image.fromarray(x[..., 0] if x.shape[2] == 1 else x), shape, crop) for x in images])


def attempt(read: Callable[[str], T], path: str) -> T | Exception:
    try:
        return read(path)
    except Exception as error:  # Pillow's decoders raise a dozen types
        return error


def on_all_cores(read: Callable[[str], T], paths: Sequence[str], step: int) -> Iterator[list[T | Exception]]:
    """What `read` gives or raises for each path, `step` paths at a time. Pillow decodes outside the GIL."""
    step = max(step, cores())
    with ThreadPoolExecutor(cores()) as pool:
        for start in range(0, len(paths), step):
            block = paths[start : start + step]
            # Handing over one small file costs as much as reading it.
            size = max(1, len(block) // (8 * cores()))
            shares = [block[i : i + size] for i in range(0, len(block), size)]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of odd metadata, which changes no pixel
                done = list(pool.map(lambda share: [attempt(read, path) for path in share], shares))
            yield [result for share in done for result in share]


def complaint(path: str, error: Exception) -> str:
    if isinstance(error, Image.UnidentifiedImageError):
        return f"{path!r} ({'not a known image format' if Path(path).stat().st_size else 'empty'})"
    return f"{path!r} ({getattr(error, 'strerror', None) or str(error)[:120] or type(error).__name__})"

"""Brings a user's picture to the polarity and framing of data such as MNIST: one figure on plain ground."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL import Image

from cnn_raw.data.dataset import Shape, Split
from cnn_raw.data.photos import decode, fit, header, read_photo

NEAR = 32  # grey levels from the background that still count as background
WORKING_SIDE = 512


@dataclass(frozen=True)
class Framing:
    """What the training images share. `Framing()`, as for photographs, leaves every picture alone."""

    background: int | None = None  # the grey level of the border, where it is always dark or always light
    extent: float | None = None  # the figure's longer side over the image's, where figures are centred
    smallest: float = 0.0  # the range of extents
    largest: float = 1.0
    offset: float = 0.0  # the furthest that a centre of mass is from the middle, over the side
    y: float = 0.5  # the usual centre of mass, as shares of the side; MNIST's is half a pixel off
    x: float = 0.5

    @classmethod
    def fit(cls, split: Split) -> "Framing":
        images = split.spread(min(512, max(16, 2**22 // int(np.prod(split.shape))))).images
        if split.shape[2] not in (1, 3) or min(split.shape[:2]) < 8 or (images != images[..., :1]).any():
            return cls()
        grey = images[..., 0].astype(np.float32)
        background = int(np.median(border(grey)))
        plain = np.percentile(np.abs(border(grey) - background), 25, axis=1) <= NEAR
        if 2 * NEAR < background < 255 - 2 * NEAR or plain.mean() < 0.99:
            return cls()
        figures = [ink for ink in np.abs(grey - background) if ink.max() > 2 * NEAR]
        extents, offsets = np.array([*map(measure, figures)] or [(0, 1)]).T
        if np.percentile(offsets, 75) > 0.12 or np.ptp(np.percentile(extents, [25, 75])) > 0.15:
            return cls(background)
        y, x = np.divide(centre(np.mean(figures, 0)), split.shape[:2])
        return cls(
            background, *map(float, (np.median(extents), min(extents), max(extents), max(offsets), y, x))
        )

    def state(self) -> dict[str, Any]:
        """JSON values, for `Framing(**state)`."""
        return asdict(self)

    def read(self, path: str, shape: Shape, crop: bool) -> tuple[np.ndarray, tuple[str, ...]]:
        """uint8 [H, W, C], and what was done to it. A picture like the training data stays as it is."""
        image = read_photo(path, shape, crop)
        if self.background is None:
            return image, ()
        prepared = header(path)[:2] == shape[:2]
        for candidate, done in ((image, ()), (255 - image, ("inverted",))):
            if self.matches(candidate[..., 0], prepared):
                return candidate, done
        return self.reframe(decode(path, WORKING_SIDE).convert("L"), shape) or (image, ())

    def matches(self, grey: np.ndarray, prepared: bool) -> bool:
        """An image of the network's own size is taken as framed already: only its polarity is in question."""
        ink = np.abs(grey.astype(np.float32) - (self.background or 0))
        if np.percentile(border(ink), 10 if prepared else 25) > NEAR:
            return False
        if prepared or self.extent is None:
            return True
        extent, offset = measure(ink)
        return self.smallest - 0.05 <= extent <= self.largest + 0.05 and offset <= self.offset + 0.03

    def reframe(self, photo: Image.Image, shape: Shape) -> tuple[np.ndarray, tuple[str, ...]] | None:
        """Finds the ink, scales its box to the usual extent, and centres it by its mass."""
        photo.thumbnail((2 * WORKING_SIDE, 2 * WORKING_SIDE))
        contrast = np.asarray(photo, np.float32) - paper(np.asarray(photo, np.float32))
        dark_ink, dark_ground = -contrast.min() > contrast.max(), (self.background or 0) < 128
        contrast = -contrast if dark_ink else contrast
        if contrast.max() < NEAR:
            return None
        ink = np.clip((contrast / contrast.max() - 0.2) / 0.7, 0, 1)  # the grain of paper drops out
        done: tuple[str, ...] = ("inverted",) if dark_ink == dark_ground else ()
        picture = Image.fromarray((255 * ink).astype(np.uint8))
        if self.extent is not None:
            (top, bottom), (left, right), (y, x) = *box(ink), centre(ink)
            zoom = max((bottom - top) / shape[0], (right - left) / shape[1]) / self.extent
            height, width = zoom * shape[0], zoom * shape[1]
            y, x = y - self.y * height, x - self.x * width
            picture = picture.crop((x, y, x + width, y + height))
            done += ("cropped and centred",)
        small = fit(picture, shape) / np.float32(255)
        ground, figure = self.background or 0, 255 if dark_ground else 0
        image = ground + (figure - ground) * small / max(small.max(), 0.01)  # shrinking fades a thin stroke
        return np.rint(image).astype(np.uint8), done or ("given a plain background",)


def border(grey: np.ndarray) -> np.ndarray:
    """[..., H, W] -> the outermost pixels, [..., 2H + 2W]."""
    return np.concatenate([grey[..., 0, :], grey[..., -1, :], grey[..., 0], grey[..., -1]], -1)


def paper(grey: np.ndarray) -> np.ndarray:
    """The background as a plane through the border, as light falls unevenly on a photographed sheet."""
    basis = np.stack([np.ones_like(grey), *np.indices(grey.shape, np.float32)])  # [3, H, W]
    levels, places = border(grey), border(basis).T
    away = np.abs(levels - np.median(levels))
    clear = away <= np.percentile(away, 80)  # ink may touch the border
    return np.tensordot(np.linalg.lstsq(places[clear], levels[clear])[0], basis, 1)


def box(ink: np.ndarray) -> tuple[tuple[int, int], tuple[int, int]]:
    """(top, bottom), (left, right) of the ink, but for specks of under half a percent of it."""

    def span(axis: int) -> tuple[int, int]:
        lines = (ink >= ink.max() / 4).sum(axis)
        first, last = np.searchsorted(np.cumsum(lines), [0.005 * lines.sum(), 0.995 * lines.sum()])
        gaps = np.flatnonzero(np.pad(lines, 1) == 0) - 1  # a stroke counts to its end
        return int(gaps[gaps < first].max()) + 1, int(gaps[gaps > last].min())

    return span(1), span(0)


def centre(ink: np.ndarray) -> tuple[float, float]:
    """The centre of mass (y, x), in pixels from the corner."""
    y, x = (np.average(np.arange(len(mass)) + 0.5, weights=mass + 1e-9) for mass in (ink.sum(1), ink.sum(0)))
    return float(y), float(x)


def measure(ink: np.ndarray) -> tuple[float, float]:
    """A figure's extent and its offset from the middle, as shares of the image's side."""
    extent = np.diff(box(ink))[:, 0] / ink.shape
    return float(extent.max()), float(np.abs(np.divide(centre(ink), ink.shape) - 0.5).max())
